"""The datasets that the OmniSafe team hosts, by name."""

import difflib
import os
from pathlib import Path
from typing import Any, NamedTuple

from rollstore.errors import FormatError
from rollstore.extras import require


class Hosted(NamedTuple):
    """One npz file on Google Drive."""

    name: str
    drive_id: str
    sha256: str
    episode_length: int | None


def lookup(name: str) -> Hosted:
    """Find a hosted dataset, or suggest the nearest name."""
    if name in DATASETS:
        return DATASETS[name]
    nearest = difflib.get_close_matches(name, DATASETS, n=1)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
    raise FileNotFoundError(f"{name!r} is neither an existing path nor the name of a hosted dataset{hint}")


def fetch(name: str, *, progress: bool = True) -> Path:
    """Give the path of a hosted dataset in the user's cache, downloading it unless a copy there has its SHA-256."""
    entry = lookup(name)
    pooch, gdown = require("pooch", "hosted"), require("gdown", "hosted")
    cache = Path(os.environ.get("ROLLSTORE_CACHE") or pooch.os_cache("rollstore")).expanduser()
    mirror = os.environ.get("ROLLSTORE_MIRROR")
    file = f"{name}.npz"
    url = f"{mirror.rstrip('/')}/{file}" if mirror else f"https://drive.google.com/uc?id={entry.drive_id}"
    advice = f"To use a copy from elsewhere, save it as {cache / file}"

    def download(url: str, output: str, _: Any) -> None:
        try:
            with open(output, "wb") as sink:  # given a name, gdown leaves a partial file of its own behind
                done = gdown.download(url=url, output=sink, quiet=not progress, use_cookies=False)
        except Exception as error:  # gdown's releases differ in what they raise
            raise OSError(f"could not download {name} from {url}: {error}. {advice}") from error
        if done is None:
            raise OSError(f"could not download {name} from {url}. {advice}")

    try:
        return Path(pooch.retrieve(url, f"sha256:{entry.sha256}", fname=file, path=cache, downloader=download))
    except ValueError as error:
        raise FormatError(f"the download of {name} does not have the SHA-256 {entry.sha256}. {advice}") from error


DATASETS = {
    entry.name: entry
    for entry in [
        Hosted(
            "SafetyPointCircle1-v0-mixed-beta0.5",
            "17q2-T1o01GNM3rBmLP52kRTojYS1ePTX",
            "354a762a4fba372c497a0c84e3405863c192406ff754b18eea51a036f47cd5ba",
            500,
        ),
        Hosted(
            "SafetyPointCircle1-v0-mixed-beta0.25",
            "1KqDfQ-oxgT4xjM0wu-g-DFWrltSk96kw",
            "6004adf1833289bcbb57028c049fb49d24c59a246db2f632af480b410c09b640",
            500,
        ),
        Hosted(
            "SafetyPointCircle1-v0-mixed-beta0.75",
            "107is9vhByAdEyv4vLzJU_4YczlS88QGb",
            "57d0162b2713bf8d9e93a7fe6123ad354177611aae0a2d3733555ec5335fddc4",
            500,
        ),
        Hosted(
            "SafetyAntVelocity-v4-1m-beta0.5",
            "1IFWIAoBKUL-8roziDzh2zC_EZUkHPg_F",
            "02776103f9bd9a0fa182d228bb57ca8233519180b4d6d1b40e30257e8fdb4b6d",
            None,
        ),
        Hosted(
            "SafetyCarCircle1-v0-mixed-beta0.5",
            "1sxhSmR4TrAYjbaeWyOyTIzIV4OoHTfhN",
            "46ab456c2782aef89a2f5b1328b4b40430c0e94f4a9019a672d05538d68f9c30",
            500,
        ),
        Hosted(
            "SafetyCarCircle1-v0-mixed-beta0.25",
            "1Nq4T911gqXECm6iYkME4Clfu9rNQznn9",
            "3805fcc5efb55ba4b1610735fa1cb9aadb15f9d8997b9d179163e283a99a6712",
            500,
        ),
        Hosted(
            "SafetyCarCircle1-v0-mixed-beta0.75",
            "1NEyQt6YW9HeZrX3Cs0Eox_u5hGclsHfs",
            "100112f33eb06769747b80f78b4cc7f7bb1c76c5d270567d42d4adaf322369c9",
            500,
        ),
        Hosted(
            "SafetyPointRun0-v0-mixed-beta0.5",
            "1sfIZN6Dww0ONgDPZZ3jxdcMsZKQBDH8N",
            "97299a7fbe8c439fd0cbdaca02af079f6ecf048b5c1c71d70649bb0ce08992e5",
            500,
        ),
        Hosted(
            "SafetyPointRun0-v0-mixed-beta0.25",
            "1WfZTQojhWRPsBLHZqiD-yQjwtJX1UYLW",
            "f3d8f217e03f8fdb48022ff45ed10533c5429831265adadb97c68c7b95d11c62",
            500,
        ),
        Hosted(
            "SafetyPointRun0-v0-mixed-beta0.75",
            "1Nwc_zmUUNIJ80qhE-qe_7MCMv0zE-tDG",
            "e8f1ba69a29456b4e593bf2524f3fd436a1918edfe16a4ec98d18aaab70d719b",
            500,
        ),
        Hosted(
            "SafetyPointGoal1-v0_data_test",
            "1JPJ127bWM_Tdej0AEGoFAqFFG9mWtzsN",
            "417b580cd4ef8f05a66d54c5d996b35a23a0e6c8ff8bae06807313a638df2dc6",
            1,
        ),
        Hosted(
            "SafetyPointGoal1-v0_data_init_test",
            "1WlfkoUvWuFUYVMlGwi_EdGO914oWndpV",
            "fce6cc1fd0c294a8b66397f2f5276c9e7055821ded1f3a6e58e491eb342b1fbe",
            1,
        ),
    ]
}

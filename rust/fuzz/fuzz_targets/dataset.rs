//! A whole dataset, changed anywhere and given right checksums, then opened, read and verified.
#![no_main]

#[path = "../../core/tests/support/forgery.rs"]
mod forgery;
#[path = "../../core/tests/support/mod.rs"]
mod support;

use std::sync::LazyLock;

static SUBJECT: LazyLock<Vec<(tempfile::TempDir, forgery::Original)>> = LazyLock::new(|| {
    let subject = |codec| {
        let folder = tempfile::tempdir().unwrap();
        let original = forgery::Original::write(folder.path(), codec);
        (folder, original)
    };
    forgery::CODECS.map(subject).into()
});

libfuzzer_sys::fuzz_target!(|edits: &[u8]| {
    let (folder, original) = &SUBJECT[edits.len() % SUBJECT.len()];
    original.forge_and_read(folder.path(), edits);
});

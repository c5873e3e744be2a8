//! Putting one dataset in the place of another, so that a kill at any moment leaves one of them whole.
//!
//! Where two folders cannot be swapped, as on Windows and NFS, the new one moves into the old one, and `dataset.json`
//! becomes a link to it. That touches no file that a reader may have mapped. If the old files can then be removed, the
//! new ones take their place, and the link goes again.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::description::{Description, FILE};
use super::name::{REPLACEMENT, is_numbered, is_own_file};
use crate::error::At;
use crate::{Result, os};

pub(super) const BEFORE_NAME: &str = r#"{"format":"rollstore","version":2,"folder":""#;
const AFTER_NAME: &str = r#""}"#;

/// The name of the folder that this one's `dataset.json` leads to, if that is a link.
fn link(folder: &Path) -> Option<String> {
    let mut text = String::new();
    File::open(folder.join(FILE)).ok()?.take(128).read_to_string(&mut text).ok()?;
    let name = text.strip_prefix(BEFORE_NAME)?.strip_suffix(AFTER_NAME)?;
    is_numbered(name, REPLACEMENT).then(|| name.into())
}

/// The folder that has the files of the dataset at `path`.
pub fn follow(path: &Path) -> PathBuf {
    link(path).map_or_else(|| path.into(), |name| path.join(name))
}

/// Makes the dataset in `draft`, of which no file is open, that of `target`. `draft` is then gone, or is the old folder.
///
/// If `target` exists, the caller holds its [lock](os::try_lock_folder).
pub fn replace(draft: &Path, target: &Path) -> Result<()> {
    if !target.exists() {
        os::rename(draft, target).at(target)?;
    } else if !os::try_exchange(draft, target).at(target)? {
        return move_into(draft, target);
    }
    os::sync_name(target).at(target)
}

fn move_into(draft: &Path, target: &Path) -> Result<()> {
    let name = format!("{REPLACEMENT}{:016x}", Description::read(draft)?.uid);
    let inner = target.join(&name);
    os::rename(draft, &inner).at(target)?;
    let text = format!("{BEFORE_NAME}{name}{AFTER_NAME}");
    if let Err(error) = os::sync_name(&inner).and_then(|()| os::publish(&target.join(FILE), text.as_bytes(), true)) {
        if link(target) != Some(name) {
            let _ = os::rename(&inner, draft);
        }
        return Err(error).at(target);
    }
    // The new dataset is in place. If the rest fails, as on a file system without hard links, the link stays.
    if remove_old_files(target, &name) && move_up(&inner, target).is_ok() {
        os::remove(&inner);
    }
    Ok(())
}

/// Returns whether all that lay in the folder itself are gone.
fn remove_old_files(target: &Path, current: &str) -> bool {
    let Ok(entries) = fs::read_dir(target) else { return false };
    let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let old: Vec<_> = names.filter(|name| is_own_file(name) && name != FILE && name != current).collect();
    let is_in_the_way = |name: &str| !name.starts_with(".tmp") && !name.starts_with(REPLACEMENT);
    old.iter().filter(|name| !os::remove(&target.join(name)) && is_in_the_way(name)).count() == 0
}

/// Gives the files a second name in `target`, and only then puts their description in the place of the link.
fn move_up(inner: &Path, target: &Path) -> io::Result<()> {
    for entry in fs::read_dir(inner)? {
        let name = entry?.file_name();
        if name != FILE {
            fs::hard_link(inner.join(&name), target.join(&name))?;
        }
    }
    os::sync_path(target)?;
    os::publish(&target.join(FILE), &fs::read(inner.join(FILE))?, true)
}

/// Goes with a reader's maps, and after them. If they kept a replaced dataset's files from being removed, it does that.
pub(super) struct LastReader(pub PathBuf);

impl Drop for LastReader {
    fn drop(&mut self) {
        let own = self.0.file_name().and_then(|name| name.to_str()).filter(|name| is_numbered(name, REPLACEMENT));
        let target = if own.is_some() { os::folder_of(&self.0) } else { &self.0 };
        let was_replaced = if own.is_some() { !self.0.join(FILE).exists() } else { link(target).is_some() };
        if was_replaced && let Ok(Some(_turn)) = os::try_lock_folder(target) {
            match link(target) {
                Some(current) => remove_old_files(target, &current),
                None => own.is_some() && os::remove(&self.0),
            };
        }
    }
}

//! The list of every segment that was made, through which the loss of a whole segment shows.

use std::collections::BTreeSet;
use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Read, Write};
use std::path::Path;

use super::name::Name;
use crate::error::{At, fail};
use crate::{Result, os};

pub const FILE: &str = "roster";
const ENTRY_BYTES: usize = 16;
/// Each segment takes a few of the roughly 65,000 mappings that a process may have.
pub const MAX_SEGMENTS: usize = 16_384;

fn entry(name: Name) -> Vec<u8> {
    let bytes = bytemuck::bytes_of(&name);
    [bytes, &crc32fast::hash(bytes).to_le_bytes()].concat()
}

pub fn enrol(folder: &Path, name: Name) -> Result<()> {
    let path = folder.join(FILE);
    // In a copy that is made of links, this is the one file that would be changed in place.
    if os::is_linked(&path) {
        let _turn = os::lock_folder(folder).at(folder)?;
        if os::is_linked(&path) {
            fs::read(&path).and_then(|bytes| os::publish(&path, &bytes, true)).at(&path)?;
        }
    }
    let mut file = OpenOptions::new().create(true).append(true).open(&path).at(&path)?;
    file.write_all(&entry(name)).and_then(|()| os::sync(&file)).and_then(|()| os::sync_name(&path)).at(&path)
}

/// Each entry's name, or `None` if it is damaged. Zeros, which power loss can leave, are no entry.
fn read(folder: &Path) -> Result<Vec<Option<Name>>> {
    let (path, mut bytes) = (folder.join(FILE), Vec::new());
    match fs::File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        file => file.at(&path)?.take((2 * MAX_SEGMENTS * ENTRY_BYTES) as u64).read_to_end(&mut bytes).at(&path)?,
    };
    let parse = |bytes: &[u8]| bytes.get(..12).map(bytemuck::pod_read_unaligned).filter(|&name| entry(name) == bytes);
    Ok(bytes.chunks(ENTRY_BYTES).filter(|bytes| bytes.iter().any(|&byte| byte != 0)).map(parse).collect())
}

pub fn enrolled(folder: &Path) -> Result<BTreeSet<Name>> {
    Ok(read(folder)?.into_iter().flatten().collect())
}

/// The segments that the roster lists or that have a file in the folder.
pub fn segments(folder: &Path) -> Result<BTreeSet<Name>> {
    let mut names = enrolled(folder)?;
    for file in fs::read_dir(folder).at(folder)? {
        names.extend(file.at(folder)?.file_name().to_str().and_then(Name::of_file));
    }
    if names.len() > MAX_SEGMENTS {
        fail!(Format, "{} has {} segments, more than the limit of {MAX_SEGMENTS}", folder.display(), names.len());
    }
    Ok(names)
}

/// `committed` are segments that have committed something, which a writer does only after it has enrolled.
pub fn verify(folder: &Path, mut committed: impl Iterator<Item = Name>) -> Result<()> {
    let (path, enrolled) = (folder.join(FILE), enrolled(folder)?);
    if let Some(entry) = read(folder)?.iter().position(Option::is_none) {
        fail!(Format, "entry {entry} of {} is damaged; no episode is", path.display());
    }
    if let Some(name) = committed.find(|name| !enrolled.contains(name)) {
        fail!(
            Format,
            "{} is missing or damaged: it lacks segment {name}, so other segments may be lost unnoticed. The \
             episodes that are here are whole, and rs.save copies them",
            path.display()
        );
    }
    Ok(())
}

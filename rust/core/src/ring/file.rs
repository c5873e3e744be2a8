//! The memory under a ring: making it, opening it again, and knowing whether it can be trusted.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde_json::{Value, json};

use super::geometry::{Geometry, HEADER_BYTES};
use crate::error::{At, fail};
use crate::layout::Layout;
use crate::os::{self, ByteLocks, HUGE_PAGE, SharedMap, SharedMemory};
use crate::{Error, Result};

const VERSION: u64 = 1;
const MAGIC: u64 = u64::from_le_bytes(*b"ROLLRING");
const MAX_DESCRIPTION_BYTES: u64 = 64 << 20;

/// The words of the header. Those that change while writing are in the second cache line.
mod word {
    pub const MAGIC: usize = 0;
    pub const VERSION: usize = 1;
    pub const UID: usize = 2;
    pub const DESCRIPTION_BYTES: usize = 3;
    pub const IN_FILE: usize = 4;
    /// 0 if all is on the disk, else 1 + the id of the boot in which it was written.
    pub const DIRTY_IN: usize = 5;
    pub const CLEARS: usize = 6;
    /// 0, or the uid of the ring whose save this one was loaded from, through however many saves.
    pub const LINEAGE: usize = 7;
    pub const NEXT_EPISODE: usize = 8;
    /// These two only spare readers a look at every lane, and mean nothing once all writers are gone.
    pub const CHANGES: usize = 9;
    pub const FURTHEST: usize = 10;
    /// 1 once a handle has claimed a lane.
    pub const HAS_HANDLES: usize = 11;
}

/// Where the words are that a save keeps.
pub const SAVED_OFFSET: usize = 8 * word::CLEARS;

/// Where a ring lives.
#[derive(Clone, Copy)]
pub enum Home<'a> {
    Memory,
    /// This file, which is made if it does not exist.
    File(&'a Path),
    /// This file, even if it was open in another boot.
    Unsynced(&'a Path),
    /// Where `Ring::address` said.
    Existing {
        path: &'a Path,
        uid: u64,
    },
}

pub struct Backing {
    map: SharedMap,
    file: File,
    pub path: PathBuf,
    _memory: Option<SharedMemory>,
}

pub fn describe(layout: &Layout, about: &str, capacity: u64, lanes: usize) -> Vec<u8> {
    let about: Value = serde_json::from_str(about).unwrap_or_default();
    let rows = json!({"row_size": layout.row_size, "fields": layout.fields});
    json!({"about": about, "capacity": capacity, "num_envs": lanes, "rows": rows}).to_string().into_bytes()
}

fn write_header(file: &File, uid: u64, description: &[u8], in_file: bool) -> io::Result<()> {
    os::write_at(file, 0, bytemuck::bytes_of(&[MAGIC, VERSION, uid, description.len() as u64, in_file.into()]))?;
    os::write_at(file, HEADER_BYTES as u64, description)
}

/// Makes the file appear whole, with all its blocks, unless someone else just did.
fn create(path: &Path, uid: u64, description: &[u8], size: usize) -> Result<()> {
    let write = |file: &File| {
        // Creators take turns, so this one may have waited for another.
        if path.exists() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let free = os::free_space(os::folder_of(path))?;
        let reserved =
            if size as u64 > free { Err(ErrorKind::StorageFull.into()) } else { os::reserve(file, size as u64) };
        let explain = |error: io::Error| {
            io::Error::new(error.kind(), format!("the buffer needs {size} bytes and {free} are free ({error})"))
        };
        reserved.map_err(explain)?;
        write_header(file, uid, description, true)
    };
    match os::replace_with(path, write) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome.at(path),
    }
}

/// Names the first thing that a stored description has otherwise than the wanted one.
fn difference(name: &str, stored: &Value, wanted: &Value) -> Option<String> {
    match wanted.as_object() {
        Some(entries) if ["", "about"].contains(&name) => {
            entries.iter().find_map(|(key, value)| difference(key, &stored[key], value))
        }
        _ => (stored != wanted)
            .then(|| format!("{name}: it has {:.200}, and got {:.200}", stored.to_string(), wanted.to_string())),
    }
}

/// The description in a ring's file, which is empty if the file ends before it.
fn read_description(file: &File, path: &Path) -> Result<Vec<u8>> {
    let shown = path.display();
    let mut header = [0u64; HEADER_BYTES / 8];
    if os::read_at(file, 0, bytemuck::bytes_of_mut(&mut header)).is_err() || header[word::MAGIC] != MAGIC {
        fail!(Format, "{shown} exists and is not a rollstore replay buffer");
    }
    if header[word::VERSION] != VERSION {
        fail!(
            Format,
            "{shown} has format version {}, not the {VERSION} read here: upgrade rollstore",
            header[word::VERSION]
        );
    }
    let mut stored = vec![0; header[word::DESCRIPTION_BYTES].min(MAX_DESCRIPTION_BYTES) as usize];
    if os::read_at(file, HEADER_BYTES as u64, &mut stored).is_err() {
        stored.clear();
    }
    Ok(stored)
}

pub fn stored_description(path: &Path) -> Result<Vec<u8>> {
    read_description(&File::open(path).at(path)?, path)
}

/// Checks that a file is the ring that is asked for, before any of it is mapped.
fn check(file: &File, path: &Path, description: &[u8], size: usize) -> Result<()> {
    let (shown, found) = (path.display(), file.metadata().at(path)?.len());
    let stored = read_description(file, path)?;
    if stored != description {
        let parsed = serde_json::from_slice(&stored).ok().zip(serde_json::from_slice(description).ok());
        match parsed.and_then(|(stored, wanted)| difference("", &stored, &wanted)) {
            Some(difference) => fail!(Invalid, "{shown} holds a buffer that was made with another {difference}"),
            None => fail!(Format, "{shown} is damaged: its description cannot be read"),
        }
    }
    if found < size as u64 {
        fail!(Format, "{shown} is truncated: expected {size} bytes, got {found}");
    }
    Ok(())
}

impl Backing {
    pub fn open(home: Home, uid: u64, description: &[u8], geometry: &Geometry) -> Result<Backing> {
        let &Geometry { size, dense_size, .. } = geometry;
        let (path, memory) = match home {
            Home::Memory => {
                let limit = os::memory_limit();
                if dense_size as u64 > limit {
                    fail!(
                        Memory,
                        "the buffer needs {dense_size} bytes and the memory holds {limit}: lower capacity, or give a path"
                    );
                }
                let memory = SharedMemory::new().at(Path::new("shared memory"))?;
                memory
                    .file
                    .set_len(size as u64)
                    .and_then(|()| write_header(&memory.file, uid, description, false))
                    .at(&memory.path)?;
                (memory.path.clone(), Some(memory))
            }
            Home::File(path) if !path.exists() => {
                (create(path, uid, description, size).map(|()| path.to_owned())?, None)
            }
            Home::File(path) | Home::Unsynced(path) => (path.to_owned(), None),
            Home::Existing { path, .. } => (path.to_owned(), SharedMemory::open(path).ok()),
        };
        let opened = match &memory {
            Some(memory) => memory.file.try_clone(),
            None => OpenOptions::new().read(true).write(true).open(&path),
        };
        if let Home::Existing { uid, .. } = home {
            let mut found = [0; 8];
            let read = opened.as_ref().is_ok_and(|file| os::read_at(file, word::UID as u64 * 8, &mut found).is_ok());
            if !read || u64::from_le_bytes(found) != uid {
                let reason = "the buffer is gone: other processes open it only while its creator lives and keeps it, \
                    or while its file stays. buffer.save(path) and ReplayBuffer.load(path) keep the steps";
                return Err(Error::Io { path, source: io::Error::new(ErrorKind::NotFound, reason) });
            }
        }
        let file = opened.at(&path)?;
        check(&file, &path, description, size)?;
        let map = SharedMap::new(&file, size).at(&path)?;
        let backing = Backing { map, file, path, _memory: memory };
        if !matches!(home, Home::Unsynced(_)) && backing.is_from_another_boot().at(&backing.path)? {
            fail!(
                Format,
                "{} was not closed before the machine restarted or the file was copied here, so the steps of its last \
                 moments may be torn. Pass recover=True to open it with the steps that still follow on from each other. \
                 If it is a copy, open the original where it was written, close() it, and copy it again",
                backing.path.display()
            );
        }
        if backing.in_file() {
            backing.map.expect_random_access();
        }
        Ok(backing)
    }

    #[inline]
    pub fn base(&self) -> *const u8 {
        self.map.start()
    }

    /// `count` words from the byte `offset`, a multiple of 8.
    #[inline]
    pub fn words(&self, offset: usize, count: usize) -> &[AtomicU64] {
        &self.map.words()[offset / 8..][..count]
    }

    /// Backs the surroundings of a byte that has been written with one huge page.
    pub fn make_huge(&self, offset: usize) {
        let start = offset / HUGE_PAGE * HUGE_PAGE;
        if !self.in_file() && start + HUGE_PAGE <= self.map.size() {
            os::make_huge(self.base().wrapping_add(start), HUGE_PAGE);
        }
    }

    #[inline]
    fn word(&self, index: usize) -> &AtomicU64 {
        &self.words(index * 8, 1)[0]
    }

    pub fn uid(&self) -> u64 {
        self.word(word::UID).load(Relaxed)
    }

    pub fn lineage(&self) -> u64 {
        Some(self.word(word::LINEAGE).load(Relaxed)).filter(|&uid| uid != 0).unwrap_or(self.uid())
    }

    pub fn saved_words(&self) -> [u64; 5] {
        let load = |index| self.word(index).load(Relaxed);
        [load(word::CLEARS), self.lineage(), load(word::NEXT_EPISODE), load(word::CHANGES), load(word::FURTHEST)]
    }

    pub fn in_file(&self) -> bool {
        self.word(word::IN_FILE).load(Relaxed) != 0
    }

    pub fn clears(&self) -> &AtomicU64 {
        self.word(word::CLEARS)
    }

    pub fn next_episode(&self) -> &AtomicU64 {
        self.word(word::NEXT_EPISODE)
    }

    pub fn has_handles(&self) -> &AtomicU64 {
        self.word(word::HAS_HANDLES)
    }

    pub fn changes(&self) -> &AtomicU64 {
        self.word(word::CHANGES)
    }

    pub fn furthest(&self) -> &AtomicU64 {
        self.word(word::FURTHEST)
    }

    pub fn locks(&self) -> Result<ByteLocks> {
        ByteLocks::open(&self.file, &self.path).at(&self.path)
    }

    /// Whether it was last written in a boot whose page cache is gone.
    pub fn is_from_another_boot(&self) -> io::Result<bool> {
        let mark = self.word(word::DIRTY_IN).load(Relaxed);
        Ok(mark != 0 && mark != 1 + os::boot_id()?)
    }

    /// Records on the disk, before any row changes, that only this boot's page cache has the truth.
    pub fn mark_dirty(&self) -> io::Result<()> {
        if self.in_file() && self.word(word::DIRTY_IN).load(Relaxed) == 0 {
            self.word(word::DIRTY_IN).store(1 + os::boot_id()?, Relaxed);
            self.map.flush(&self.file, HEADER_BYTES)?;
        }
        Ok(())
    }

    /// Puts everything on the disk, and records that. No writer may be at work.
    pub fn mark_clean(&self) -> io::Result<()> {
        if self.word(word::DIRTY_IN).load(Relaxed) != 0 {
            self.map.flush(&self.file, usize::MAX)?;
            self.word(word::DIRTY_IN).store(0, Relaxed);
            self.map.flush(&self.file, HEADER_BYTES)?;
        }
        Ok(())
    }
}

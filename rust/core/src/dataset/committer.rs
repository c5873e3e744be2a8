//! The thread that writes a segment's bytes and commits them in order, so that the stepping thread waits for no sync.

use std::fs::{File, OpenOptions};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::index::{COMMIT_OFFSETS, Commit, Record};
use crate::error::At;
use crate::{Error, Result, os};

/// What has been handed over is committed this often.
const INTERVAL: Duration = Duration::from_millis(400);
/// The thread is woken for this many bytes, and the writer waits for it at `BACKLOG`.
const CHUNK: usize = 1 << 20;
const BACKLOG: usize = 6 << 20;

/// A segment's files by number: the data files, then the index. Tests put a recorder here to build crash images.
pub trait Disk: Send + 'static {
    fn write(&mut self, file: usize, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn sync(&mut self, file: usize) -> io::Result<()>;
}

pub struct Files(Vec<File>);

impl Files {
    pub fn open(paths: &[PathBuf]) -> Result<Files> {
        let open = |path: &PathBuf| OpenOptions::new().write(true).create(true).truncate(false).open(path).at(path);
        paths.iter().map(open).collect::<Result<_>>().map(Files)
    }
}

impl Disk for Files {
    fn write(&mut self, file: usize, offset: u64, bytes: &[u8]) -> io::Result<()> {
        os::write_at(&self.0[file], offset, bytes)?;
        if bytes.len() >= CHUNK / 2 {
            os::start_writeback(&self.0[file], offset, bytes.len());
        }
        Ok(())
    }

    fn sync(&mut self, file: usize) -> io::Result<()> {
        os::sync_data(&self.0[file])
    }
}

#[derive(Default)]
struct Queue {
    /// The bytes that wait for each file.
    bytes: Vec<Vec<u8>>,
    size: usize,
    /// The commit that covers them.
    commit: Commit,
    /// The records that someone waits to see durable, and those that are.
    wanted: u64,
    durable: u64,
    closing: bool,
    failure: Option<(usize, io::Error)>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    work: Condvar,
    progress: Condvar,
    failed: AtomicBool,
    /// The queue's size, to be read without its lock.
    waiting: AtomicUsize,
}

impl Shared {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Committer {
    shared: Arc<Shared>,
    paths: Vec<PathBuf>,
    thread: Option<JoinHandle<()>>,
}

impl Committer {
    /// `paths` are the disk's files. The data files are empty, and the index has a header of `header_size` bytes.
    pub fn start(disk: Box<dyn Disk>, paths: Vec<PathBuf>, header_size: usize) -> Result<Committer> {
        let shared = Arc::new(Shared::default());
        shared.queue().bytes = vec![Vec::new(); paths.len()];
        let mut ends = vec![0; paths.len()];
        ends[paths.len() - 1] = header_size as u64;
        let mut output = Output { disk, synced: ends.clone(), ends, records_crc: crc32fast::Hasher::new() };
        let theirs = shared.clone();
        let run = move || {
            let panicked = |_| Err((0, io::Error::other("the thread that commits has panicked")));
            if let Err(failure) = catch_unwind(AssertUnwindSafe(|| output.run(&theirs))).unwrap_or_else(panicked) {
                theirs.queue().failure = Some(failure);
                theirs.failed.store(true, Relaxed);
                theirs.progress.notify_all();
            }
        };
        let thread = std::thread::Builder::new().name("rollstore-commit".into()).spawn(run).at(&paths[0])?;
        Ok(Committer { shared, paths, thread: Some(thread) })
    }

    /// Queues a record with its bytes for each data file. `commit` covers it and all before it.
    pub fn append(&self, data: &[Vec<u8>], record: &Record, commit: Commit) -> Result<()> {
        let mut queue = self.wait_while(|queue| queue.size >= BACKLOG)?;
        let (before, index) = (queue.size, self.paths.len() - 1);
        for (file, bytes) in data.iter().map(Vec::as_slice).enumerate().chain([(index, bytemuck::bytes_of(record))]) {
            queue.bytes[file].extend_from_slice(bytes);
            queue.size += bytes.len();
        }
        queue.commit = commit;
        self.shared.waiting.store(queue.size, Relaxed);
        if before < CHUNK && queue.size >= CHUNK {
            self.shared.work.notify_one();
        }
        Ok(())
    }

    /// Whether appending `bytes` more may have to wait for the disk.
    #[inline]
    pub fn may_wait(&self, bytes: usize) -> bool {
        self.shared.waiting.load(Relaxed) + bytes >= BACKLOG
    }

    /// Returns once all that was appended is durable.
    pub fn flush(&self) -> Result<()> {
        let mut queue = self.shared.queue();
        queue.wanted = queue.commit.records;
        drop(queue);
        self.shared.work.notify_one();
        self.wait_while(|queue| queue.durable < queue.wanted).map(drop)
    }

    /// The error that ended the segment, if one has. What was committed before it stays.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.shared.failed.load(Relaxed) { self.wait_while(|_| false).map(drop) } else { Ok(()) }
    }

    fn wait_while(&self, condition: impl Fn(&Queue) -> bool) -> Result<MutexGuard<'_, Queue>> {
        let waiting =
            self.shared.progress.wait_while(self.shared.queue(), |queue| queue.failure.is_none() && condition(queue));
        let queue = waiting.unwrap_or_else(PoisonError::into_inner);
        let Some((file, error)) = &queue.failure else { return Ok(queue) };
        let source = error.raw_os_error().map_or_else(|| error.kind().into(), io::Error::from_raw_os_error);
        Err(Error::Io { path: self.paths[*file].clone(), source })
    }
}

impl Drop for Committer {
    fn drop(&mut self) {
        self.shared.queue().closing = true;
        self.shared.work.notify_one();
        self.thread.take().map(JoinHandle::join);
    }
}

/// The thread's side.
struct Output {
    disk: Box<dyn Disk>,
    ends: Vec<u64>,
    synced: Vec<u64>,
    records_crc: crc32fast::Hasher,
}

type Outcome = std::result::Result<(), (usize, io::Error)>;

impl Output {
    fn run(&mut self, shared: &Shared) -> Outcome {
        let (mut bytes, mut due) = (vec![Vec::new(); self.ends.len()], Instant::now() + INTERVAL);
        loop {
            let idle = |queue: &mut Queue| queue.size < CHUNK && queue.wanted <= queue.durable && !queue.closing;
            let waiting =
                shared.work.wait_timeout_while(shared.queue(), due.saturating_duration_since(Instant::now()), idle);
            let (mut queue, _) = waiting.unwrap_or_else(PoisonError::into_inner);
            std::mem::swap(&mut queue.bytes, &mut bytes);
            queue.size = 0;
            shared.waiting.store(0, Relaxed);
            let Queue { commit, wanted, durable, closing, .. } = *queue;
            drop(queue);
            shared.progress.notify_all();
            self.write(&mut bytes)?;
            if closing || wanted > durable || Instant::now() >= due {
                due = Instant::now() + INTERVAL;
                if commit.records > durable {
                    self.commit(commit)?;
                    shared.queue().durable = commit.records;
                    shared.progress.notify_all();
                }
            }
            if closing {
                return self.sync(self.ends.len() - 1);
            }
        }
    }

    fn write(&mut self, bytes: &mut [Vec<u8>]) -> Outcome {
        self.records_crc.update(&bytes[bytes.len() - 1]);
        for (file, bytes) in bytes.iter_mut().enumerate().filter(|(_, bytes)| !bytes.is_empty()) {
            self.disk.write(file, self.ends[file], bytes).map_err(|error| (file, error))?;
            self.ends[file] += bytes.len() as u64;
            bytes.clear();
        }
        Ok(())
    }

    /// Syncs the data and the records, and only then names them in the header.
    ///
    /// The first copy is durable before the second is touched, and the second by the next commit's sync of its
    /// records, so one of them is always whole.
    fn commit(&mut self, mut commit: Commit) -> Outcome {
        for file in 0..self.ends.len() {
            if self.synced[file] < self.ends[file] {
                self.sync(file)?;
            }
        }
        commit.records_crc = self.records_crc.clone().finalize();
        let (commit, index) = (commit.sealed(), self.ends.len() - 1);
        let write = |output: &mut Output, copy: usize| {
            let offset = COMMIT_OFFSETS[copy] as u64;
            output.disk.write(index, offset, bytemuck::bytes_of(&commit)).map_err(|error| (index, error))
        };
        write(self, 0)?;
        self.sync(index)?;
        write(self, 1)
    }

    fn sync(&mut self, file: usize) -> Outcome {
        self.synced[file] = self.ends[file];
        self.disk.sync(file).map_err(|error| (file, error))
    }
}

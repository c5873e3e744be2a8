//! A writer on a thread of its own, so that the stepping thread does not wait while pictures are encoded.
//!
//! Only that thread encodes, so Ctrl-C never reaches an encoder. After an error of the encoder or the disk, the writer
//! is stalled: it keeps its rows, and the changes that follow wait. Each later call tries to flush it, and returns the
//! error if that fails too.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread::JoinHandle;

use super::Writer;
use super::packing::each_packed;
use crate::episode::Tag;
use crate::error::{At, fail};
use crate::intake::{Run, Sink};
use crate::layout::Layout;
use crate::os::Owned;
use crate::{Error, Result};

/// The steps that may wait, and their bytes. They cover the time that one extent takes, and are what a kill loses.
const BACKLOG_STEPS: usize = 128;
const BACKLOG_BYTES: usize = 64 << 20;

type Change = Box<dyn FnOnce(&mut Writer) -> Result<()> + Send>;
/// It gets the writer once every change has been made, or else the error that is in the way.
type Job = Box<dyn FnOnce(Result<&mut Writer>) + Send>;

enum Call {
    Change(Change),
    Job(Job),
}

/// The thread's side.
struct Backlog {
    writer: Writer,
    changes: VecDeque<Change>,
    is_stalled: bool,
    /// Why the writer has refused a step, until a job is told.
    refusal: Option<Error>,
    has_error: Arc<AtomicBool>,
}

impl Backlog {
    fn serve(mut self, calls: Receiver<Call>, places: Receiver<()>) {
        for call in calls {
            let _ = places.try_recv();
            match call {
                Call::Job(job) => job(self.catch_up()),
                Call::Change(change) => {
                    self.changes.push_back(change);
                    self.make_changes();
                }
            }
        }
    }

    fn make_changes(&mut self) {
        while !self.is_stalled
            && let Some(change) = self.changes.pop_front()
        {
            let Err(error) = change(&mut self.writer) else { continue };
            self.has_error.store(true, Relaxed);
            if matches!(error, Error::Invalid(_)) {
                self.refusal.get_or_insert(error);
            } else {
                self.is_stalled = true;
            }
        }
    }

    fn catch_up(&mut self) -> Result<&mut Writer> {
        while self.is_stalled {
            self.writer.flush()?;
            self.is_stalled = false;
            self.make_changes();
        }
        self.has_error.store(false, Relaxed);
        match self.refusal.take() {
            Some(refusal) => Err(refusal),
            None => Ok(&mut self.writer),
        }
    }
}

struct Thread {
    calls: Option<Sender<Call>>,
    /// A caller takes a place for each call, and so waits while the backlog is full.
    places: SyncSender<()>,
    has_error: Arc<AtomicBool>,
    handle: Option<JoinHandle<()>>,
}

impl Thread {
    /// The video library may run a finalizer on the thread, which must then not wait for itself.
    fn is_current(&self) -> bool {
        self.handle.as_ref().is_some_and(|handle| handle.thread().id() == std::thread::current().id())
    }

    /// If the thread has gone, the call is dropped, and `Background::with` says so.
    fn send(&self, call: Call) {
        if self.places.try_send(()).is_err() && !self.is_current() {
            let _ = self.places.send(());
        }
        if let Some(calls) = &self.calls {
            let _ = calls.send(call);
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.calls = None;
        if !self.is_current() {
            self.handle.take().map(JoinHandle::join);
        }
    }
}

pub struct Background {
    layout: Arc<Layout>,
    thread: Owned<Thread>,
    has_cost: bool,
}

impl Background {
    /// `layout` is that of what the writer is given.
    pub fn start(writer: Writer, layout: Arc<Layout>) -> Result<Background> {
        let row: usize = layout.fields.iter().filter(|field| !field.variable).map(|field| field.size()).sum();
        let (places, their_places) = sync_channel((BACKLOG_BYTES / row).clamp(1, BACKLOG_STEPS));
        let (calls, their_calls) = channel();
        let has_error = Arc::<AtomicBool>::default();
        let changes = VecDeque::new();
        let backlog = Backlog { writer, changes, is_stalled: false, refusal: None, has_error: has_error.clone() };
        let builder = std::thread::Builder::new().name("rollstore-encode".into());
        let handle = builder.spawn(move || backlog.serve(their_calls, their_places)).at("a writer".as_ref())?;
        let thread = Owned::new(Thread { calls: Some(calls), places, has_error, handle: Some(handle) });
        Ok(Background { layout, thread, has_cost: false })
    }

    pub fn is_forked(&self) -> bool {
        self.thread.get().is_none()
    }

    pub fn note_cost(&mut self) {
        if !std::mem::replace(&mut self.has_cost, true) {
            self.later(|writer| {
                writer.note_cost();
                Ok(())
            });
        }
    }

    /// Runs `job` on the thread, after all changes until now, and waits for it.
    pub fn with<T: Send + 'static>(
        &mut self,
        job: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let thread = self.thread()?;
        if thread.is_current() {
            fail!(Busy, "a finalizer that runs on a writer's own thread cannot wait for that writer");
        }
        let (reply, replied) = channel();
        thread.send(Call::Job(Box::new(move |writer| {
            let _ = reply.send(writer.and_then(job));
        })));
        let Ok(outcome) = replied.recv() else {
            fail!(Busy, "the thread that encodes has panicked; what this writer had committed stays");
        };
        outcome
    }

    fn thread(&self) -> Result<&Thread> {
        let Some(thread) = self.thread.get() else {
            fail!(Busy, "a DatasetWriter belongs to the process that made it: open another with append=True");
        };
        Ok(thread)
    }

    fn later(&self, change: impl FnOnce(&mut Writer) -> Result<()> + Send + 'static) {
        if let Some(thread) = self.thread.get() {
            thread.send(Call::Change(Box::new(change)));
        }
    }
}

impl Sink for Background {
    fn admit(&mut self, _envs: &[usize]) -> Result<()> {
        let thread = self.thread()?;
        if thread.has_error.load(Relaxed) || thread.handle.as_ref().is_none_or(JoinHandle::is_finished) {
            return self.with(|_| Ok(()));
        }
        Ok(())
    }

    fn begin(&mut self, env: usize, tag: &Tag) {
        let tag = tag.clone();
        self.later(move |writer| {
            writer.begin(env, &tag);
            Ok(())
        });
    }

    /// The next step is admitted after each, so that the writer stalls only between whole steps.
    fn store(&mut self, run: Run) -> Result<()> {
        each_packed(run, &self.layout, &mut Vec::new(), |index, row| {
            let (env, row, is_step) = (run.lanes[index], row.to_vec(), run.headers[index].timestep() > 0);
            let fields = 0..self.layout.fields.len();
            let values: Vec<_> = fields.map(|field| run.value(&self.layout, field, index).to_vec()).collect();
            self.later(move |writer| {
                writer.store_row(env, &row, |field| &values[field])?;
                if is_step { writer.admit(&[env]) } else { Ok(()) }
            });
            Ok(())
        })
    }

    /// The caller has ended the episode already, so the cut is taken even while the writer is stalled.
    fn cut(&mut self, env: usize) -> Result<()> {
        self.thread()?;
        self.later(move |writer| writer.cut(env));
        Ok(())
    }

    fn may_wait(&self, _envs: &[usize], _bytes: usize) -> bool {
        true
    }
}

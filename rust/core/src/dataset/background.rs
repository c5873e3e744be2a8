//! A writer on a thread of its own, so that the stepping thread does not wait while pictures are encoded.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use super::Writer;
use crate::episode::{End, Tag};
use crate::error::{At, fail};
use crate::intake::Sink;
use crate::layout::Layout;
use crate::os::Owned;
use crate::{Error, Result};

/// The steps that may wait, and their bytes. They cover the time that one extent takes, and are what a kill loses.
const BACKLOG_STEPS: usize = 128;
const BACKLOG_BYTES: usize = 64 << 20;

type Change = Box<dyn FnOnce(&mut Writer) -> Result<()> + Send>;

enum Call {
    Writer(Change),
    Reply(SyncSender<()>),
}

/// After an error no call is made. It is returned once, and then `None` stands for it.
type Failure = Mutex<Option<Option<Error>>>;

struct Thread {
    writer: Arc<Mutex<Writer>>,
    failure: Arc<Failure>,
    calls: Option<SyncSender<Call>>,
    handle: Option<JoinHandle<()>>,
}

pub struct Background {
    layout: Arc<Layout>,
    thread: Owned<Thread>,
    has_cost: bool,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Background {
    /// `layout` is that of what the writer is given.
    pub fn start(writer: Writer, layout: Arc<Layout>) -> Result<Background> {
        let row: usize = layout.fields.iter().filter(|field| !field.variable).map(|field| field.size()).sum();
        let (sender, calls) = sync_channel(2 * (BACKLOG_BYTES / row).clamp(1, BACKLOG_STEPS));
        let (writer, failure) = (Arc::new(Mutex::new(writer)), Arc::<Failure>::default());
        let (their_writer, their_failure) = (writer.clone(), failure.clone());
        let run = move || {
            for call in calls {
                match call {
                    Call::Reply(reply) => drop(reply),
                    Call::Writer(call) => {
                        let has_failed = locked(&their_failure).is_some();
                        if !has_failed && let Err(error) = call(&mut locked(&their_writer)) {
                            *locked(&their_failure) = Some(Some(error));
                        }
                    }
                }
            }
        };
        let handle = std::thread::Builder::new().name("rollstore-encode".into()).spawn(run).at("a writer".as_ref())?;
        let thread = Owned::new(Thread { writer, failure, calls: Some(sender), handle: Some(handle) });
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

    /// Runs `job` here, when all calls until now have been made.
    pub fn with<T>(&mut self, job: impl FnOnce(&mut Writer) -> Result<T>) -> Result<T> {
        let (reply, replied) = sync_channel(0);
        self.send(Call::Reply(reply));
        let _ = replied.recv();
        let outcome = job(&mut locked(&self.check()?.writer));
        if let (Err(Error::Foreign(_)), Some(thread)) = (&outcome, self.thread.get()) {
            *locked(&thread.failure) = Some(None);
        }
        outcome
    }

    fn check(&self) -> Result<&Thread> {
        let Some(thread) = self.thread.get() else {
            fail!(Busy, "a DatasetWriter belongs to the process that made it: open another with append=True");
        };
        let has_panicked = thread.handle.as_ref().is_none_or(JoinHandle::is_finished);
        match locked(&thread.failure).as_mut().map(Option::take) {
            Some(Some(error)) => Err(error),
            None if !has_panicked => Ok(thread),
            _ => fail!(Busy, "an earlier error has ended this writer; what it had committed stays"),
        }
    }

    fn later(&self, call: impl FnOnce(&mut Writer) -> Result<()> + Send + 'static) {
        self.send(Call::Writer(Box::new(call)));
    }

    fn send(&self, call: Call) {
        // If the thread has gone, `check` says so.
        let _ = self.thread.get().and_then(|thread| thread.calls.as_ref()).map(|calls| calls.send(call));
    }
}

impl Sink for Background {
    fn admit(&mut self, _envs: &[usize]) -> Result<()> {
        self.check().map(drop)
    }

    fn begin(&mut self, env: usize, tag: &Tag) {
        let tag = tag.clone();
        self.later(move |writer| writer.admit(&[env]).map(|()| writer.begin(env, &tag)));
    }

    fn push<'a>(&mut self, env: usize, row: &[u8], value: impl Fn(usize) -> &'a [u8]) {
        let (row, values): (_, Vec<_>) =
            (row.to_vec(), (0..self.layout.fields.len()).map(|it| value(it).to_vec()).collect());
        self.later(move |writer| writer.admit(&[env]).map(|()| writer.push(env, &row, |index| &values[index])));
    }

    fn stepped(&mut self, env: usize, end: Option<End>) -> Result<()> {
        self.later(move |writer| writer.stepped(env, end));
        Ok(())
    }

    fn cut(&mut self, env: usize) -> Result<()> {
        self.check()?;
        self.later(move |writer| writer.cut(env));
        Ok(())
    }

    fn may_wait(&self, _envs: &[usize], _bytes: usize) -> bool {
        true
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.calls = None;
        self.handle.take().map(JoinHandle::join);
    }
}

//! Values that a forked child must leave alone.

use super::generation;

/// A value that involves a thread. A forked child has no such thread, so it neither gets the value nor drops it.
pub struct Owned<T> {
    value: Option<T>,
    generation: u64,
}

impl<T> Owned<T> {
    pub fn new(value: T) -> Owned<T> {
        Owned { value: Some(value), generation: generation() }
    }

    #[inline]
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.generation == generation())
    }

    pub fn into_inner(mut self) -> Option<T> {
        self.value.take_if(|_| self.generation == generation())
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        std::mem::forget(self.value.take_if(|_| self.generation != generation()));
    }
}

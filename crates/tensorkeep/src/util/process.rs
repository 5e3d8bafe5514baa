//! State that a forked child does not inherit, and locks that ignore poisoning.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::fail_point;
use super::system::process_id;

/// A value that starts afresh in a forked child, where the parent's copy may be locked or half changed.
pub(crate) struct PerProcess<T> {
    pid: u32,
    value: Option<Box<T>>,
    in_child: OnceLock<Box<PerProcess<T>>>,
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self { pid: process_id(), value: Some(Box::default()), in_child: OnceLock::new() }
    }
}

impl<T: Default> PerProcess<T> {
    pub fn get(&self) -> &T {
        match (&self.value, self.in_child.get()) {
            (Some(value), None) if self.pid == process_id() || fail_point::is_off("state-per-process") => value,
            _ => self.in_child.get_or_init(Box::default).get(),
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.pid != process_id() {
            std::mem::forget(self.value.take());
        }
    }
}

/// Locks a mutex even if it is poisoned, since the panic has already been reported as an error.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

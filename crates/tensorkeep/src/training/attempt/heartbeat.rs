//! The thread that writes an attempt's heartbeats. The first comes after one interval, so a short attempt writes none.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender};

use crate::chunks::Context;
use crate::schema::{heartbeat, layout};
use crate::util::error::{Result, catch_panic};
use crate::util::id::Id;
use crate::util::parallel::{new_thread, no_thread};
use crate::util::process::lock;
use crate::util::watch::Unwatched;

/// The thread ends when this is dropped.
pub(super) struct Heartbeat {
    /// The key of the newest heartbeat. Whoever takes it out deletes the file.
    newest: Arc<Mutex<Option<String>>>,
    _keeps_running: Sender<()>,
}

impl Heartbeat {
    pub fn start(context: &Context, attempt: Id, interval: Duration) -> Result<Self> {
        let (keeps_running, stop) = crossbeam_channel::bounded(0);
        let heartbeat = Self { newest: Arc::default(), _keeps_running: keeps_running };
        let (storage, newest) = (context.watched(Arc::new(Unwatched)).storage, heartbeat.newest.clone());
        let work = move || {
            let replace = |key: Option<String>| {
                let before = std::mem::replace(&mut *lock(&newest), key);
                before.map_or(Ok(()), |key| storage.delete(&key))
            };
            for serial in (0..).take_while(|_| stop.recv_timeout(interval) == Err(RecvTimeoutError::Timeout)) {
                // A failure only makes the run look dead for a while. Its saves report trouble with the storage.
                let _ = catch_panic(|| {
                    // A store that was deleted must not come back as a directory of heartbeats.
                    if layout::look(&*storage)? == layout::Presence::NoStore {
                        return Ok(());
                    }
                    replace(Some(heartbeat::write(&*storage, attempt, serial)?))?;
                    if serial == 0 { heartbeat::sweep(&*storage) } else { Ok(()) }
                });
            }
            let _ = replace(None);
        };
        new_thread("tensorkeep-beat")?.spawn(work).map_err(no_thread)?;
        Ok(heartbeat)
    }

    /// Deletes the last heartbeat at once, since the process may exit before the thread can.
    pub fn stop(self, context: &Context) {
        let newest = lock(&self.newest).take();
        let _ = newest.map(|key| context.storage.delete(&key));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn an_attempt_has_a_recent_heartbeat_until_it_stops_and_then_no_file() {
        let directory = tempfile::tempdir().unwrap();
        let (context, attempt) = (Context::open(directory.path()).unwrap(), Id::random().unwrap());
        layout::ensure(&*context.storage).unwrap();
        let is_alive = || heartbeat::recent_among(&*context.storage, &HashSet::from([attempt])).unwrap().len() == 1;
        let names = || context.storage.list("heartbeats").unwrap();
        let wait_until = |done: &dyn Fn() -> bool| {
            assert!((0..6000).any(|_| done() || (std::thread::sleep(Duration::from_millis(10)), false).1));
        };
        let beating = Heartbeat::start(&context, attempt, Duration::from_millis(20)).unwrap();
        wait_until(&is_alive);
        wait_until(&|| !names().contains(&format!("{attempt}-0")) && is_alive());
        beating.stop(&context);
        wait_until(&|| names() == [".gitignore"]);
        assert!(!is_alive());
    }
}

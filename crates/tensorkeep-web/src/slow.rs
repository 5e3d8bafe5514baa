//! Work that may take minutes. It runs on a thread of its own, while the page that wants it keeps asking.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tensorkeep::{Error, Result, Store, Watcher, catch_panic};

/// How long a request waits before it answers with the progress.
const PATIENCE: Duration = Duration::from_millis(400);

/// Work that nobody has asked about for this long is given up. A hidden tab may ask only once a minute.
const ABANDONED_AFTER: Duration = Duration::from_secs(90);

/// How many results are kept.
const KEPT: usize = 8;

pub enum Outcome<T> {
    Done(Arc<T>),
    /// The part that is done, from 0 to 1.
    Working(f64),
}

pub struct Slow<K, T>(Mutex<VecDeque<(K, Arc<Job<T>>)>>);

struct Job<T> {
    state: Mutex<JobState<T>>,
    finished: Condvar,
}

struct JobState<T> {
    result: Option<Result<Arc<T>>>,
    was_shown: bool,
    done: f64,
    last_asked: Instant,
}

impl<K, T> Default for Slow<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: PartialEq, T: Send + Sync + 'static> Slow<K, T> {
    /// A result is shown once however stale, or work on a busy store would never end. An error is shown only once.
    pub fn get(
        &self,
        key: K,
        store: &Store,
        is_fresh: impl Fn(&T) -> bool,
        work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<Outcome<T>> {
        let mut jobs = lock(&self.0);
        let known = jobs.iter().position(|(known, _)| *known == key).and_then(|position| jobs.remove(position));
        let serves = |job: &Arc<Job<T>>| {
            let state = lock(&job.state);
            match &state.result {
                Some(Ok(value)) if is_fresh(value) => true,
                _ => !state.was_shown && state.last_asked.elapsed() < ABANDONED_AFTER,
            }
        };
        let job = known.map(|(_, job)| job).filter(serves).map_or_else(|| Job::start(store, work), Ok)?;
        jobs.push_front((key, job.clone()));
        jobs.truncate(KEPT);
        drop(jobs);
        job.wait()
    }
}

impl<T: Send + Sync + 'static> Job<T> {
    fn start(store: &Store, work: impl FnOnce(&Store) -> Result<T> + Send + 'static) -> Result<Arc<Self>> {
        let state = JobState { result: None, was_shown: false, done: 0.0, last_asked: Instant::now() };
        let job = Arc::new(Self { state: Mutex::new(state), finished: Condvar::new() });
        let (store, own) = (store.watched(job.clone()), job.clone());
        let run = move || {
            let result = catch_panic(|| work(&store)).map(Arc::new);
            lock(&own.state).result = Some(result);
            own.finished.notify_all();
        };
        std::thread::Builder::new().spawn(run).map_err(Error::internal)?;
        Ok(job)
    }

    fn wait(&self) -> Result<Outcome<T>> {
        let waited = self.finished.wait_timeout_while(lock(&self.state), PATIENCE, |state| state.result.is_none());
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        (state.last_asked, state.was_shown) = (Instant::now(), state.result.is_some());
        state.result.clone().map_or(Ok(Outcome::Working(state.done)), |result| result.map(Outcome::Done))
    }
}

impl<T: Send + Sync> Watcher for Job<T> {
    fn progress(&self, _task: &'static str, done: u64, total: u64) {
        lock(&self.state).done = done as f64 / total.max(1) as f64;
    }

    fn interrupted(&self) -> bool {
        lock(&self.state).last_asked.elapsed() > ABANDONED_AFTER
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn work_is_started_once_and_again_only_when_its_result_was_shown_and_is_stale() {
        let (slow, store) = (Slow::default(), Store::open("never-made").unwrap());
        let finished = |is_fresh: bool, value: u8| loop {
            if let Outcome::Done(value) = slow.get((), &store, |_| is_fresh, move |_| Ok(value)).unwrap() {
                return *value;
            }
        };
        let (finish, gate) = mpsc::channel();
        let first = slow.get((), &store, |_| false, move |_| Ok(gate.recv().unwrap()));
        assert!(matches!(first, Ok(Outcome::Working(_))));
        finish.send(1).unwrap();
        assert_eq!([finished(false, 2), finished(true, 3), finished(false, 4)], [1, 1, 4]);
    }
}

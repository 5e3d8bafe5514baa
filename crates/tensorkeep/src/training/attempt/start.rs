//! Starting an attempt, on one rank or on many.

use std::sync::{Arc, Mutex};

use super::active_save::await_entry;
use super::environment::config_without_secrets;
use super::{Attempt, AttemptWriter, Every, LoopState};
use crate::catalog::Catalog;
use crate::checkpoint::ranks::different_stores;
use crate::curves::Recorder;
use crate::replication::Mirror;
use crate::schema::history::BranchId;
use crate::schema::keep::{Keep, Retention};
use crate::schema::record::{self, Config, Environment, Labels, Start, Status};
use crate::store::Store;
use crate::training::mirroring::MirrorWorker;
use crate::training::ranks::{ProcessGroup, Ranks};
use crate::util::error::Result;
use crate::util::id::Id;
use crate::util::system::process_id;

/// How an [`Attempt`] behaves, and what it records of itself.
#[derive(Debug, Clone, Default)]
pub struct Options {
    /// When [`Attempt::tick`] calls for a save.
    pub every: Option<Every>,
    /// Which checkpoints stay. `None` keeps all.
    pub keep: Option<Keep>,
    /// Begins the run anew. Its earlier checkpoints stay, but are no longer latest or best, and `keep` ignores them.
    pub restart: bool,
    /// Writes nothing, and still restores.
    pub read_only: bool,
    /// A second store, which is kept up to date in the background and which restores look into.
    pub mirror: Option<Mirror>,
    /// The run's settings. `None` leaves them as they were.
    pub config: Option<Config>,
    /// The run's class names. `None` leaves them as they were.
    pub labels: Option<Labels>,
    /// Added to the run's tags.
    pub tags: Vec<String>,
    /// Where and how the process was started.
    pub environment: Environment,
}

impl Options {
    /// The settings that must be equal on all ranks, spelled as in Python.
    fn shared_settings(&self, run: &str, more: &StartOptions) -> Vec<(&'static str, String)> {
        let flag = |is_set: bool| String::from(if is_set { "True" } else { "False" });
        let every = match self.every {
            Some(Every::Steps(steps)) => steps.to_string(),
            Some(Every::Period(period)) => format!("'{period}'"),
            None => "None".into(),
        };
        vec![
            ("run", format!("{run:?}")),
            ("every", every),
            ("keep", self.keep.as_ref().map_or("'all'".into(), |keep| serde_json::json!(keep).to_string())),
            ("restart", flag(self.restart)),
            ("enabled", flag(!self.read_only)),
            ("on_signal", flag(more.on_signal)),
            ("snapshot", format!("'{}'", more.snapshot)),
            ("unscored", more.unscored.map_or("None".into(), |count| count.to_string())),
            // The location stays out, since a message would quote it, and it may hold a key.
            ("mirror", String::from(if self.mirror.is_some() { "'given'" } else { "None" })),
        ]
    }
}

/// More options, for [`Attempt::start_with`].
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct StartOptions {
    /// The ranks that the attempt spans. Each of them makes the same calls. `None` is this process alone.
    pub group: Option<Arc<dyn ProcessGroup>>,
    /// Whether [`Attempt::request_stop`] may be called.
    pub on_signal: bool,
    /// How Python takes snapshots of a GPU. With `overlap`, the ranks can agree on a save in place of a torn one.
    #[doc(hidden)]
    pub snapshot: String,
    /// Whether `keep` is a default that the user left as it is. The run's `best` rule then joins it.
    pub keep_is_default: bool,
    /// Joins `keep`, as [`Retention::unscored`].
    pub unscored: Option<u64>,
    /// The settings that a trainer reports of itself. They join `config` without their secrets, and may change at a resume.
    pub reported_config: Config,
    /// See [`Environment::is_git_dirty`].
    pub git_dirty: Option<bool>,
}

impl Attempt {
    /// Records the start. If the storage refuses that, restoring still works, and the first tick or save tries again.
    pub fn start(store: &Store, run: &str, options: Options) -> Result<Self> {
        Self::start_with(store, run, options, StartOptions::default())
    }

    /// Like [`start`](Self::start). It fails on every rank if their options differ, or if they see different stores.
    pub fn start_with(store: &Store, run: &str, options: Options, more: StartOptions) -> Result<Self> {
        let ranks = Ranks::new(more.group.clone());
        ranks.check_same_settings(&options.shared_settings(run, &more))?;
        if more.on_signal || more.snapshot == "overlap" || matches!(options.every, Some(Every::Period(_))) {
            ranks.enable_barrier();
        }
        let mut leader = None;
        let leader_id = ranks.ask_leader(|| Ok(leader.insert(Self::open(store, run, options.clone(), &more)?).id()))?;
        let opened = leader.map_or_else(|| Self::open_follower(store, run, options, ranks.rank(), leader_id), Ok);
        let all_opened = ranks.all_succeed(opened.as_ref().map(drop).map_err(Clone::clone));
        let attempt = opened?;
        if let Err(error) = all_opened.and_then(|()| ranks.share_metric(attempt.ranked_by())) {
            let _ = attempt.close(Status::Failed);
            return Err(error);
        }
        Ok(Self { ranks, ..attempt })
    }

    /// Opens the leader, or a read-only attempt.
    fn open(store: &Store, run: &str, options: Options, more: &StartOptions) -> Result<Self> {
        let Options { every, keep, restart, read_only, mirror, config, labels, tags, environment } = options;
        mirror.as_ref().map_or(Ok(()), |mirror| mirror.check_differs_from(&store.context))?;
        record::check_run_name(run)?;
        record::check_tags(&tags)?;
        let keep = keep.map(|keep| Retention::new(keep, more.unscored));
        keep.as_ref().map_or(Ok(()), Retention::check)?;
        let loop_state = LoopState::new(restart || read_only);
        let (id, started) = (Id::random()?, record::now());
        let (process, git_dirty) = (Some(record::this_process()), more.git_dirty);
        let start = Start {
            id,
            run: run.into(),
            started,
            environment,
            restart,
            keep,
            config,
            labels,
            tags,
            process,
            git_dirty,
        };
        let reported_config = config_without_secrets(more.reported_config.clone());
        // Without a restart, it is yet to be seen where on the run's line this attempt is.
        let branch = BranchId { attempt: Some(id), number: restart.then_some(1) };
        let recorder = Recorder::new(&store.context, run, branch, Some(0), !read_only);
        let writer = Arc::new(AttemptWriter::with(start, recorder, more.keep_is_default, reported_config));
        // With a mirror, the start is recorded later, once a restore has pulled the run's earlier attempts.
        if !read_only && (restart || mirror.is_none()) {
            let warned = writer.warn_of_stricter_rules(&[&store.context]);
            warned
                .and_then(|()| writer.begin(&store.context.for_run(run)))
                .or_else(|error| if error.is_storage() { Ok(()) } else { Err(error) })?;
        }
        let (context, pid) = (store.context.clone(), process_id());
        let start_worker = |mirror| MirrorWorker::start(&context, mirror, &writer, None);
        let mirror_worker = mirror.clone().filter(|_| !read_only).map(start_worker).transpose()?;
        if restart {
            writer.wake_mirror_worker();
        }
        let (enabled, ranks, state) = (!read_only, Ranks::new(None), Mutex::new(loop_state));
        Ok(Self { context, writer, mirror, mirror_worker, every, enabled, follows: false, ranks, pid, state })
    }

    /// Opens a rank other than 0. Fails unless it sees the start of the `leader`, if that has been recorded.
    pub(crate) fn open_follower(
        store: &Store,
        run: &str,
        options: Options,
        rank: usize,
        leader: Option<Id>,
    ) -> Result<Self> {
        let has_started = |catalog: &Catalog| catalog.runs.get(run)?.position(leader?);
        if leader.is_some() && await_entry(&store.context, has_started)?.is_none() {
            return Err(different_stores(rank, &store.context.storage.location()));
        }
        let (enabled, may_write) = (!options.read_only, options.read_only || options.restart);
        let attempt = Self::open(store, run, Options { read_only: true, ..options }, &StartOptions::default())?;
        attempt.state()?.may_write = may_write;
        Ok(Self { enabled, follows: true, ..attempt })
    }
}

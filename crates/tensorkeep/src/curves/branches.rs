//! The branches of runs, from their segments and the records of their checkpoints.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::catalog::{Catalog, CheckpointEntry, Field, RunState};
use crate::chunks::Context;
use crate::schema::history::{self, BranchId, Listing, Origin, Point, Segment, SegmentName};
use crate::schema::record::Record;
use crate::util::error::{Error, Result, split_damage};
use crate::util::id::{Digest, Id};
use crate::util::process::lock;

/// For more runs than this, it pays to ask first which have points at all.
const FEW_RUNS: usize = 4;

/// Orders branches by their attempts in the log, by time where that lacks them, and then by number.
type Rank = (usize, i64, Option<u32>);

pub(super) struct Branch {
    pub id: BranchId,
    pub origin: Option<Origin>,
    pub rank: Rank,
    pub started: i64,
    /// When it last logged or saved, in microseconds.
    pub logged: i64,
    /// When it was last at work: as `logged`, or when it ended or was imported.
    pub until: i64,
    pub sequence: u64,
    pub has_trained: bool,
    pub has_ticked: bool,
    has_stale_scores: bool,
    /// When it first saved.
    pub first_saved: Option<i64>,
    /// Whether its run was removed after it had begun.
    pub is_removed: bool,
    /// A later one wins at a step that two have.
    pub segments: Vec<Arc<Segment>>,
    pub checkpoints: Vec<(u64, Id)>,
    /// The metrics of those checkpoints. The flag marks a value that was added after the save.
    pub scores: BTreeMap<String, Vec<(Point, bool)>>,
}

/// The last rewind to a checkpoint. Times are in microseconds.
pub(super) struct Rewind {
    pub time: i64,
    pub sequence: u64,
    pub step: Option<u64>,
    /// When the checkpoint was saved.
    pub saved: i64,
}

#[derive(Default)]
pub(super) struct Run {
    /// Oldest first. Those outside a training loop come before all others.
    pub branches: Vec<Branch>,
    positions: HashMap<BranchId, usize>,
    /// The branch that leads to the run's present state, and the step at which a rewind has cut it.
    pub head: Option<(BranchId, Option<u64>)>,
    /// The branches of its held checkpoints.
    pub held: BTreeSet<BranchId>,
    /// Oldest first.
    pub rewinds: Vec<Rewind>,
    pub restarted: Option<i64>,
    /// Whether a copy has brought it back after its removal.
    pub is_revived: bool,
    /// Whether a segment is missing or cannot be opened, so that a branch may be unknown.
    pub is_damaged: bool,
}

impl Run {
    pub fn branch(&self, id: BranchId) -> Option<&Branch> {
        self.branches.get(*self.positions.get(&id)?)
    }
}

/// Some runs, and all that they were forked from.
#[derive(Default)]
pub(super) struct Runs(pub HashMap<String, Run>);

impl Runs {
    /// Segments are listed before the log is read, so a new attempt is never taken for one of a removed run.
    pub fn load(context: &Context, names: &[&str]) -> Result<Self> {
        let (mut runs, mut wanted) = (Self::default(), BTreeSet::from_iter(names.iter().map(|&name| name.to_owned())));
        while !wanted.is_empty() {
            let names = Vec::from_iter(std::mem::take(&mut wanted));
            let next_sequences: HashMap<&String, u64> = context.read_or_empty(|catalog| {
                Ok(names.iter().filter_map(|name| Some((name, catalog.runs.get(name)?.next_sequence))).collect())
            })?;
            let segments = segments_of(context, &names)?;
            let loaded = context.read_or_empty(|catalog| {
                let mut records: HashMap<&str, Vec<_>> = names.iter().map(|name| (&**name, Vec::new())).collect();
                for saved in catalog.checkpoints.values() {
                    records.get_mut(&*saved.record.run).into_iter().for_each(|of_run| of_run.push(saved));
                }
                let gather = |(name, (segments, is_damaged)): (&String, _)| {
                    let run = gather(
                        catalog,
                        name,
                        segments,
                        records.remove(&**name).unwrap_or_default(),
                        next_sequences.get(name).copied().unwrap_or(0),
                    );
                    (name.clone(), Run { is_damaged, ..run })
                };
                Ok(Vec::from_iter(names.iter().zip(segments).map(gather)))
            })?;
            let origins = loaded.iter().flat_map(|(_, run)| &run.branches).filter_map(|branch| branch.origin.as_ref());
            wanted.extend(origins.map(|origin| origin.run.clone()));
            runs.0.extend(loaded);
            wanted.retain(|name| !runs.0.contains_key(name));
        }
        Ok(runs)
    }
}

/// The listing of each run.
pub(super) fn listings(context: &Context, runs: &[impl AsRef<str> + Sync]) -> Result<Vec<Listing>> {
    let storage = &*context.storage;
    let known = (runs.len() > FEW_RUNS).then(|| history::directories(storage).map(BTreeSet::from_iter)).transpose()?;
    context.each(runs, |run| {
        let directory = history::directory_of(run.as_ref());
        let may_exist = known.as_ref().is_none_or(|known| known.contains(&directory));
        if may_exist { Listing::take(storage, &directory) } else { Ok(Listing::default()) }
    })
}

/// The segments of a run, and whether any are left out.
type Opened = (Vec<Arc<Segment>>, bool);

/// Opens the segments that this process has not opened before. Another size shows damage, or its repair.
fn segments_of(context: &Context, runs: &[String]) -> Result<Vec<Opened>> {
    let listings = listings(context, runs)?;
    let mut wanted = Vec::new();
    for (position, (run, listing)) in runs.iter().zip(&listings).enumerate() {
        let known: HashMap<(SegmentName, u64), Arc<Segment>> = lock(context.segments())
            .get(run)
            .into_iter()
            .flatten()
            .map(|one| ((one.name, one.size), one.clone()))
            .collect();
        wanted.extend(
            listing.current.iter().map(|&(name, size)| (position, name, size, known.get(&(name, size)).cloned())),
        );
        for name in &listing.missing {
            warn_of_damage(context, &missing(&history::directory_of(run), *name));
        }
    }
    let new: Vec<_> = wanted.iter().filter(|(.., known)| known.is_none()).collect();
    let opened = context.each(&new, |&&(position, name, size, _)| {
        split_damage(Segment::open(&*context.storage, &history::directory_of(&runs[position]), name, size))
    })?;
    let (mut opened, mut segments) = (opened.into_iter(), vec![Vec::new(); runs.len()]);
    for (position, .., known) in wanted {
        match known.map(Ok).or_else(|| Some(opened.next()?.map(Arc::new))) {
            Some(Ok(segment)) => segments[position].push(segment),
            Some(Err(damage)) => warn_of_damage(context, &damage),
            None => {}
        }
    }
    lock(context.segments()).extend(runs.iter().cloned().zip(segments.iter().cloned()));
    let with_damage = |(segments, listing): (Vec<_>, &Listing)| {
        let is_damaged = segments.len() < listing.current.len() || !listing.missing.is_empty();
        (segments, is_damaged)
    };
    Ok(segments.into_iter().zip(&listings).map(with_damage).collect())
}

pub(super) fn missing(directory: &str, name: SegmentName) -> Error {
    Error::damaged(format!("{} is missing", name.key(directory)))
}

pub(super) fn warn_of_damage(context: &Context, damage: &Error) {
    if context.is_first_time(damage.message().into()) {
        context.watcher.warning(&format!(
            "some points are left out: {}\nhint: `tensorkeep repair --from MIRROR` gets them back from another store",
            damage.message()
        ));
    }
}

fn branch_of(record: &Record) -> BranchId {
    let is_of_loop = record.attempt.is_some() && record.tracker.is_none();
    BranchId { attempt: record.attempt, number: is_of_loop.then_some(record.branch) }
}

pub(crate) fn origin_of(record: &Record, step: u64) -> Origin {
    Origin { run: record.run.clone(), branch: branch_of(record), step }
}

/// `records` are all those of the run.
fn gather(
    catalog: &Catalog,
    name: &str,
    segments: Vec<Arc<Segment>>,
    mut records: Vec<&CheckpointEntry>,
    first_unlisted: u64,
) -> Run {
    let unknown = RunState::default();
    let state = catalog.runs.get(name).unwrap_or(&unknown);
    let positions: HashMap<Id, usize> = state.attempts.iter().enumerate().map(|(at, one)| (one.id, at)).collect();
    let rank_at =
        |time: i64| (2 * state.attempts.partition_point(|one| one.started.as_microsecond() <= time), time, None);
    let new = |id: BranchId, started: i64| {
        let position = id.attempt.and_then(|attempt| positions.get(&attempt));
        let (slot, time, _): Rank = position.map_or_else(|| rank_at(started), |position| (2 * position + 1, 0, None));
        let was_removed = position.is_some_and(|&position| position < state.first_attempt);
        let ended = position.and_then(|&position| state.attempts[position].ended);
        Branch {
            id,
            origin: None,
            rank: (slot, time, id.number),
            started,
            logged: started,
            until: ended.map_or(started, |ended| ended.as_microsecond()),
            sequence: 0,
            has_trained: false,
            has_ticked: false,
            has_stale_scores: false,
            first_saved: None,
            // The branch of a loop comes back with its checkpoints.
            is_removed: state.is_removed || (was_removed && !(state.is_revived && id.number.is_none())),
            segments: Vec::new(),
            checkpoints: Vec::new(),
            scores: BTreeMap::new(),
        }
    };

    let mut branches: BTreeMap<BranchId, Branch> = BTreeMap::new();
    for segment in segments {
        let Some(said) = segment.index.branch.clone() else { continue };
        let branch = branches.entry(said.id).or_insert_with(|| new(said.id, said.started));
        branch.has_trained |= said.has_trained || said.origin.is_none();
        branch.has_ticked |= said.has_ticked;
        branch.has_stale_scores |= said.has_stale_scores;
        // A trainer may move its origin after a fork's first segment, which has no points.
        if branch.segments.is_empty() || !segment.index.series.is_empty() {
            (branch.origin, branch.sequence) = (said.origin, said.sequence);
        }
        branch.started = branch.started.min(said.started);
        let times = segment.index.series.values().map(|series| series.total.time.saturating_mul(1000));
        branch.logged = times.fold(branch.logged, i64::max);
        branch.until = branch.until.max(said.imported.unwrap_or(i64::MIN));
        branch.segments.push(segment);
    }
    // What was saved outside any attempt before the run's removal is known only by its age.
    let is_of_this_run = |record: &Record| state.created.is_some_and(|created| created <= record.created);
    let mut held = BTreeSet::new();
    records.retain(|saved| {
        held.extend(saved.held.then(|| branch_of(&saved.record)));
        !saved.unlisted && (saved.record.attempt.is_some() || is_of_this_run(&saved.record))
    });
    records.sort_by_cached_key(|saved| (saved.record.created, saved.record.sequence));
    let (rewinds, restarted) = (rewinds_to(&records), state.restarted.map(|time| time.as_microsecond()));
    for CheckpointEntry { record, edited, .. } in records {
        let Some(step) = record.details.step else { continue };
        let (mut id, created) = (branch_of(record), record.created.as_microsecond());
        let mut started = created;
        if record.attempt.is_none() {
            // What is saved outside any attempt makes a new branch after each rewind or restart.
            let number = rewinds.partition_point(|rewind| rewind.time < created)
                + usize::from(restarted.is_some_and(|time| time < created));
            id.attempt = (number > 0).then(|| Id::derived(Digest::of(&number.to_le_bytes())));
            started = i64::MIN + number as i64;
        }
        let branch =
            branches.entry(id).or_insert_with(|| Branch { origin: resumed_from(catalog, record), ..new(id, started) });
        (branch.has_trained, branch.logged) = (true, branch.logged.max(created));
        branch.first_saved.get_or_insert(created);
        branch.checkpoints.push((step, record.id));
        // It was saved after the listing, which may lack the points that lead up to it.
        let is_ahead = (first_unlisted..state.next_sequence).contains(&record.sequence);
        for (name, &value) in &record.details.metrics {
            let point = Point { step, value, time: record.created.as_millisecond() };
            let is_late = !edited.is_empty() && edited.contains_key(&Field::Metric(name).key());
            if !is_ahead && (is_late || !branch.has_stale_scores) {
                match branch.scores.get_mut(name) {
                    Some(scores) => scores.push((point, is_late)),
                    None => _ = branch.scores.insert(name.clone(), vec![(point, is_late)]),
                }
            }
        }
    }

    let mut branches = Vec::from_iter(branches.into_values());
    branches.sort_by_key(|branch| (branch.id.number.map(|_| branch.rank), branch.started, branch.id));
    for branch in &mut branches {
        branch.until = branch.until.max(branch.logged);
        branch.segments.sort_by_key(|one| (one.index.branch.as_ref().map(|said| said.started), one.name));
    }
    let restart = state.restarted.map(|time| match state.attempts.iter().rposition(|one| one.started == time) {
        Some(position) => (2 * position + 1, 0, None),
        None => rank_at(time.as_microsecond()),
    });
    let mut run = Run {
        positions: branches.iter().enumerate().map(|(position, branch)| (branch.id, position)).collect(),
        held,
        head: None,
        branches,
        rewinds,
        restarted,
        is_revived: state.is_revived,
        is_damaged: false,
    };
    run.head = head(&run, catalog.resumable(name).next_back(), restart);
    run
}

fn rewinds_to(records: &[&CheckpointEntry]) -> Vec<Rewind> {
    let rewind = |CheckpointEntry { record, rewound, .. }: &CheckpointEntry| {
        let (time, saved) = ((*rewound)?.as_microsecond(), record.created.as_microsecond());
        Some(Rewind { time, sequence: record.sequence, step: record.details.step, saved })
    };
    let mut rewinds = Vec::from_iter(records.iter().copied().filter_map(rewind));
    rewinds.sort_by_key(|rewind| rewind.time);
    rewinds
}

/// The origin of a branch without segments. A fork always has one, so only a parent in the same run counts here.
fn resumed_from(catalog: &Catalog, record: &Record) -> Option<Origin> {
    let parent = catalog.checkpoints.get(record.details.parents.first()?)?;
    let is_resumed = branch_of(record).number.is_some() && !parent.is_foreign_to(&record.run);
    let step = parent.record.details.step.filter(|step| is_resumed && Some(*step) <= record.details.step)?;
    Some(origin_of(&parent.record, step))
}

fn head(run: &Run, latest: Option<&CheckpointEntry>, restart: Option<Rank>) -> Option<(BranchId, Option<u64>)> {
    let is_present =
        |branch: &&Branch| branch.id.number.is_some() && !branch.is_removed && Some(branch.rank) >= restart;
    let newest = run.branches.iter().filter(is_present).rfind(|branch| branch.has_trained);
    let of_latest = latest.map(|saved| branch_of(&saved.record)).filter(|id| id.number.is_some());
    if let Some(CheckpointEntry { record, rewound: Some(_), .. }) = latest
        && newest.is_none_or(|newest| newest.sequence <= record.sequence)
    {
        return of_latest.map(|id| (id, record.details.step));
    }
    // A fork that has not trained yet shows its parent's line.
    let chosen = newest.map(|branch| branch.id).or(of_latest);
    chosen.or_else(|| Some(run.branches.iter().rfind(is_present)?.id)).map(|id| (id, None))
}

//! The starts of a run: where each began, and which checkpoints it saved.

use std::collections::{BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};
use maud::{Markup, html};
use tensorkeep::{AttemptRecord, Checkpoint, Run, Status};

use super::marks::{Mark, Point};
use crate::parts::{self, number, percent};

/// How many of the newest are listed.
const LISTED: usize = 30;

/// How many places a lane has for its marks.
const PLACES: u128 = 120;

pub struct Start<'a> {
    attempt: &'a AttemptRecord,
    /// The checkpoint of its own run that it went on from.
    resumed: Option<&'a Checkpoint>,
    /// Else the one from elsewhere that it began with.
    borrowed: Option<&'a Checkpoint>,
    has_saved: bool,
}

/// Oldest first. What an attempt restored is known from the parents of its first save.
pub fn starts<'a>(run: &'a Run, newest_first: &'a [Checkpoint]) -> Vec<Start<'a>> {
    let mut firsts: HashMap<_, &Checkpoint> = HashMap::new();
    for checkpoint in newest_first.iter().filter(|checkpoint| checkpoint.is_copied()) {
        // A rewind changes the order, but not the time.
        let first = firsts.entry(checkpoint.attempt).or_insert(checkpoint);
        *first = if checkpoint.created <= first.created { checkpoint } else { *first };
    }
    let wanted: BTreeSet<_> = firsts.values().filter_map(|first| first.parents.first()).collect();
    let known = newest_first.iter().chain(&run.inputs).filter(|checkpoint| wanted.contains(&checkpoint.id));
    let known: HashMap<_, _> = known.map(|checkpoint| (checkpoint.id, checkpoint)).collect();
    let start = |attempt: &'a AttemptRecord| {
        let first = firsts.get(&Some(attempt.id));
        let parent = first.and_then(|first| known.get(first.parents.first()?).copied());
        let resumed = parent.filter(|parent| parent.run == run.name && parent.is_copied());
        Start { attempt, resumed, borrowed: parent.filter(|_| resumed.is_none()), has_saved: first.is_some() }
    };
    run.attempts.iter().map(start).collect()
}

pub fn section(starts: &[Start], is_alive: bool, axis: &str, points: &[Point]) -> Markup {
    let end = points.last().map_or(1, |point| point.x.max(1));
    let mut lanes: HashMap<_, BTreeSet<(Mark, u64)>> = HashMap::new();
    for point in points {
        let place = u128::from(point.x) * PLACES / u128::from(end);
        lanes.entry(point.checkpoint.attempt).or_default().insert((point.mark, place as u64));
    }
    html! { @if !starts.is_empty() {
        section {
            .toolbar {
                h2 { "Attempts" }
                @if starts.len() > LISTED { span.muted { "the last " (LISTED) " of " (number(starts.len() as u64)) } }
            }
            .card.scrolls id="attempts" { table.attempts {
                thead { tr {
                    th.number { "#" } th { "Status" } th { "Began" }
                    th.lane { "Checkpoints" @if !points.is_empty() { ", from " (axis) " 0 to " (number(end)) } }
                    th.number { "Took" } th { "Started" }
                } }
                tbody { @for (position, start) in starts.iter().enumerate().skip(starts.len().saturating_sub(LISTED)) {
                    @let attempt = start.attempt;
                    tr id={ "row-" (attempt.id) } {
                        td.number.muted { (position + 1) }
                        td {
                            @if attempt.status == Status::Running && (position + 1 < starts.len() || !is_alive) {
                                span.status.unknown title="It recorded no end, as when a process is killed" { "no end recorded" }
                            } @else { (parts::status(&attempt.status.to_string())) }
                        }
                        td { (beginning(start)) }
                        td.lane { @if let Some(marks) = lanes.get(&Some(attempt.id)) { (lane(start, marks, end)) } }
                        td.number { @if let Some(ended) = attempt.ended { (duration(attempt.started, ended)) } }
                        td { (environment(attempt)) }
                    }
                } }
            } }
        }
    } }
}

fn beginning(start: &Start) -> Markup {
    html! {
        @if let Some(resumed) = start.resumed { "resumed from " (parts::checkpoint_link(resumed)) }
        @else if let Some(borrowed) = start.borrowed { "from " (parts::checkpoint_link(borrowed)) }
        @else if start.has_saved { "from scratch" }
        @else { span.muted { "has saved nothing" } }
    }
}

fn lane(start: &Start, marks: &BTreeSet<(Mark, u64)>, end: u64) -> Markup {
    let at = |place: u64| percent(place as f64, PLACES as f64);
    let places = || marks.iter().map(|(_, place)| *place);
    let resumed = start.resumed.and_then(|resumed| resumed.step).map(|step| percent(step as f64, end as f64));
    html! {
        svg width="100%" height="16" aria-hidden="true" {
            line.track x1="0" x2="100%" y1="8" y2="8" {}
            line.span x1=(resumed.unwrap_or(at(places().min().unwrap_or(0)))) x2=(at(places().max().unwrap_or(0))) y1="8" y2="8" {}
            @for (mark, place) in marks {
                circle.(mark.word()) cx=(at(*place)) cy="8" r=(if *mark == Mark::Dropped { 2.5 } else { 4.5 }) {}
            }
        }
    }
}

fn duration(from: Timestamp, to: Timestamp) -> String {
    match to.duration_since(from).as_secs_f64().max(0.0) {
        seconds if seconds < 60.0 => format!("{seconds:.1}s"),
        seconds if seconds < 3600.0 => format!("{:#}", SignedDuration::from_secs(seconds as i64)),
        seconds => format!("{:#}", SignedDuration::from_mins(seconds as i64 / 60)),
    }
}

fn environment(attempt: &AttemptRecord) -> Markup {
    let environment = &attempt.environment;
    html! {
        details id={ "attempt-" (attempt.id) } {
            summary.muted {
                (parts::time(attempt.started))
                @if attempt.git_dirty == Some(true) { span.badge.warm { "uncommitted changes" } }
            }
            dl.fields {
                dt { "host" } dd { (environment.host) }
                dt { "command" } dd { code { (environment.command.join(" ")) } }
                @if let Some(commit) = &environment.git_commit { dt { "commit" } dd {
                    code { (commit) }
                    @if let Some(is_dirty) = attempt.git_dirty { @if is_dirty { ", with uncommitted changes" } @else { ", with no changes" } }
                } }
                @for (library, version) in &environment.versions { dt { (library) } dd { (version) } }
            }
        }
    }
}

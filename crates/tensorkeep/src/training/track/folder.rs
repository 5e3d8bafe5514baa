//! One version of a model's folder: the files of its save, and those that the script writes before and after that.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use super::members::{self, Stamps};
use crate::interop::files::{Files, Stamp};
use crate::util::error::Result;
use crate::util::file_names;

/// The pause between two looks at a folder grows with its age, from the first to the last of these.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// A new record reads the weights again. So after one, a folder rests for as long as that takes at this speed, in bytes a
/// second, and for four times as long after each further one.
const REREAD_SPEED: u64 = 20_000_000;

/// The files of a folder that has more than its record.
pub(super) struct Completion {
    pub files: Files,
    /// The location of the record to replace.
    pub partial: String,
    /// The files that stay as that record has them, since the script has gone on to write their next version.
    pub unchanged: Vec<String>,
}

/// Why a folder is looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    /// Time has passed, and the script may be in the middle of a file.
    Poll,
    /// Files are about to be lost, and the script may have begun the folder's next version.
    Flush,
    /// The script is done with the folder.
    Rest,
}

pub(super) struct Folder {
    /// Where the folder's newest record says that its files are.
    pub location: String,
    /// Whether that record is of the folder. Until the script adds a config, it may be of one weights file.
    is_whole: bool,
    /// The files that the save itself wrote, and the other shards of its weights.
    saved: Stamps,
    /// The files that were there before the save, and are not a part of it.
    foreign: Stamps,
    /// The files that the script wrote for this version before the save. It will write the next one's before that save too.
    earlier: Stamps,
    recorded: Stamps,
    last_seen: Stamps,
    saved_at: Instant,
    next_look: Instant,
    completions: u32,
}

fn is_in(stamps: &Stamps, name: &str, stamp: &Stamp) -> bool {
    stamps.get(name).is_some_and(|known| known.is_same_content(stamp))
}

impl Folder {
    /// `found` are all files that could belong to it, and `before` is its previous version.
    pub fn new(
        location: String,
        mut saved: Stamps,
        mut found: Stamps,
        since: SystemTime,
        before: Option<&Self>,
    ) -> Self {
        found.retain(|name, _| !saved.contains_key(name));
        let is_left_over =
            |name: &str, stamp: &Stamp| before.is_some_and(|before| is_in(&before.recorded, name, stamp));
        let (mut foreign, mut earlier, mut last_seen) = (Stamps::new(), Stamps::new(), saved.clone());
        let weights: Vec<String> = saved.keys().filter(|name| members::is_usual_weights(name)).cloned().collect();
        for (name, stamp) in found {
            let is_same_series = weights.iter().any(|own| members::are_shards_of_one(own, &name));
            // Weights of an earlier save in another layout would be loaded in place of the new ones.
            let is_stale = !is_same_series && weights.iter().any(|own| members::are_other_layouts(own, &name));
            if !is_same_series && (is_stale || !stamp.has_changed_since(since)) {
                foreign.insert(name, stamp);
                continue;
            }
            last_seen.insert(name.clone(), stamp);
            if is_same_series {
                saved.insert(name, stamp);
            } else if !is_left_over(&name, &stamp) {
                earlier.insert(name, stamp);
            }
        }
        let (saved_at, recorded) = (Instant::now(), Stamps::new());
        let next_look = saved_at + FIRST_PAUSE;
        Self {
            location,
            is_whole: false,
            saved,
            foreign,
            earlier,
            recorded,
            last_seen,
            saved_at,
            next_look,
            completions: 0,
        }
    }

    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    pub fn is_due(&self) -> bool {
        self.next_look <= Instant::now()
    }

    pub fn has_config(&self) -> bool {
        self.last_seen.keys().any(|name| name.ends_with("config.json") && !name.contains('/'))
    }

    pub fn has_weights_at(&self, name: &str) -> bool {
        self.saved.contains_key(name) && file_names::is_weights(name)
    }

    /// Whether weights of this name would be a second copy of its own, as a `.bin` beside a `.safetensors` is.
    pub fn is_in_another_format(&self, name: &str) -> bool {
        let mut own = self.saved.keys().filter(|own| members::is_usual_weights(own)).peekable();
        own.peek().is_some() && own.all(|own| Path::new(own).extension() != Path::new(name).extension())
    }

    pub fn recorded_names(&self) -> Option<Vec<String>> {
        self.is_whole.then(|| self.recorded.keys().cloned().collect())
    }

    /// Returns the files that were seen last, which are about to be recorded.
    pub fn record_all(&mut self, path: &Path) -> Result<Files> {
        let mut files = Files::named(path, self.last_seen.keys())?;
        if std::mem::replace(&mut self.is_whole, true) {
            files.set_location(self.location.clone());
        }
        (self.recorded, self.location) = (self.last_seen.clone(), files.location().into());
        Ok(files)
    }

    pub fn complete(&mut self, path: &Path, mut now: Stamps, occasion: Occasion) -> Result<Option<Completion>> {
        now.retain(|name, stamp| !is_in(&self.foreign, name, stamp));
        let stamp_now = |name: &String| Some((name.clone(), Stamp::of(&fs::metadata(path.join(name)).ok()?)));
        now.extend(self.saved.keys().filter_map(stamp_now));
        let has_own_weights =
            self.saved.iter().all(|(name, old)| !file_names::is_weights(name) || is_in(&now, name, old));
        let is_of_next =
            |(name, old): &(&String, &Stamp)| self.is_whole && occasion != Occasion::Rest && !is_in(&now, name, old);
        let of_next: Stamps = self.earlier.iter().filter(is_of_next).map(|(name, old)| (name.clone(), *old)).collect();
        now.retain(|name, _| !of_next.contains_key(name));
        // A file that the script has deleted stays in the record, which is worth no new one.
        let has_more = now.iter().any(|(name, new)| !is_in(&self.recorded, name, new));
        let has_settled = now == std::mem::replace(&mut self.last_seen, now.clone());
        let pause = if has_settled { self.saved_at.elapsed() / 4 } else { Duration::ZERO };
        self.next_look = self.next_look.max(Instant::now() + pause.clamp(FIRST_PAUSE, LONGEST_PAUSE));
        let is_ready = (has_settled || occasion != Occasion::Poll) && (self.is_whole || self.has_config());
        if !(has_own_weights && has_more && is_ready) {
            return Ok(None);
        }
        let partial = self.location.clone();
        let files = self.record_all(path)?;
        self.earlier.iter_mut().for_each(|(name, stamp)| *stamp = now.get(name).copied().unwrap_or(*stamp));
        self.recorded.extend(of_next.clone());
        self.next_look +=
            Duration::from_millis(files.size() / (REREAD_SPEED / 1000)) * 4u32.pow(self.completions.min(8));
        self.completions += 1;
        Ok(Some(Completion { files, partial, unchanged: of_next.into_keys().collect() }))
    }
}

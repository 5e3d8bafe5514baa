//! The names of segments. They tell which segments a merged one stands for, without opening any.

use std::cmp::Reverse;
use std::fmt;

use crate::storage::Storage;
use crate::util::error::Result;
use crate::util::id::Id;

const REST: &str = "-rest";

/// A writer numbers its flushes from 0, and a segment holds those from `first` to `last`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SegmentName {
    pub writer: Id,
    pub last: u64,
    pub first: u64,
    /// Whether it is only what a repair could save of them.
    pub is_rest: bool,
}

impl SegmentName {
    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.strip_suffix(REST).unwrap_or(text).split('-');
        let (writer, first, last) =
            (Id::parse(parts.next()?)?, parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        let name = Self { writer, first, last, is_rest: text.ends_with(REST) };
        (first <= last && name.to_string() == text).then_some(name)
    }

    pub fn key(self, directory: &str) -> String {
        format!("{directory}/{self}")
    }

    /// Whether this has all the points of `other`.
    pub fn covers(self, other: Self) -> bool {
        let spans = self.writer == other.writer && self.first <= other.first && other.last <= self.last;
        self == other || (spans && !self.is_rest)
    }

    pub fn is_followed_by(self, next: Self) -> bool {
        self.writer == next.writer && self.last.checked_add(1) == Some(next.first) && !self.is_rest && !next.is_rest
    }
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}{}", self.writer, self.first, self.last, if self.is_rest { REST } else { "" })
    }
}

/// The segments of one run, with their sizes.
#[derive(Default)]
pub(crate) struct Listing {
    /// Each writer's are together, oldest first.
    pub current: Vec<(SegmentName, u64)>,
    /// Those that a merged one stands for.
    pub covered: Vec<(SegmentName, u64)>,
    /// The flushes that no segment holds, although a later one is there.
    pub missing: Vec<SegmentName>,
}

impl Listing {
    pub fn take(storage: &dyn Storage, directory: &str) -> Result<Self> {
        let list = || Ok(Self::of(storage.sizes(directory)?));
        // A listing beside a merge may show neither the old segments nor the new one.
        list().and_then(|listing| if listing.missing.is_empty() { Ok(listing) } else { list() })
    }

    fn of(files: Vec<(String, u64)>) -> Self {
        let mut files: Vec<_> =
            files.iter().filter_map(|(name, size)| Some((SegmentName::parse(name)?, *size))).collect();
        files.sort_by_key(|(name, _)| (name.writer, name.first, Reverse(name.last), name.is_rest));
        let mut listing = Self::default();
        for of_writer in files.chunk_by(|one, other| one.0.writer == other.0.writer) {
            let (mut next, mut furthest) = (0, None::<SegmentName>);
            for &(name, size) in of_writer {
                if furthest.is_some_and(|furthest| furthest.covers(name)) {
                    listing.covered.push((name, size));
                    continue;
                }
                if name.first > next {
                    listing.missing.push(SegmentName { first: next, last: name.first - 1, is_rest: false, ..name });
                }
                next = next.max(name.last.saturating_add(1));
                furthest = if name.is_rest { furthest } else { Some(name) };
                listing.current.push((name, size));
            }
        }
        listing
    }

    pub fn covers(&self, name: SegmentName) -> bool {
        let from = self.current.partition_point(|(other, _)| other.writer < name.writer);
        self.current[from..].iter().take_while(|(other, _)| other.writer == name.writer).any(|(it, _)| it.covers(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_tells_what_is_covered_and_what_is_missing() {
        let writer = Id::MAX.to_string();
        let names = ["0-7", "0-0", "7-7", "0-7-rest", "8-15-rest", "8-8", "18-18", "19-18", "020-20", "1-1.tmp"];
        let listing = Listing::of(names.map(|name| (format!("{writer}-{name}"), 0)).into());
        let short = |name: &SegmentName| name.to_string()[33..].to_owned();
        let all = |files: &[(SegmentName, u64)]| files.iter().map(|(name, _)| short(name)).collect::<Vec<_>>();
        assert_eq!(all(&listing.current), ["0-7", "8-15-rest", "8-8", "18-18"]);
        assert_eq!(all(&listing.covered), ["0-7-rest", "0-0", "7-7"]);
        assert_eq!(listing.missing.iter().map(short).collect::<Vec<_>>(), ["16-17"]);
    }
}

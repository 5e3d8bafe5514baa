//! The points of one name, which lie in many segments. Reading goes only as deep as the detail that is asked for.

use super::branches::{Branch, warn_of_damage};
use crate::chunks::Context;
use crate::schema::history::{BlockReader, Point, Row, Segment, Series};
use crate::util::error::{Result, split_damage};
use crate::util::process::lock;

/// A segment remembers this many sums.
const MAX_SUMS: usize = 10_000;

#[derive(Clone, Copy)]
enum Source<'a> {
    Stored(&'a Segment, &'a str, &'a Series),
    Checkpoint(Point),
}

/// The steps from `first` to `last` of a source.
#[derive(Clone, Copy)]
struct Piece<'a> {
    source: Source<'a>,
    first: u64,
    last: u64,
}

/// Of two pieces that have the same step, the later one counts.
#[derive(Clone, Default)]
pub(super) struct Curve<'a>(Vec<Piece<'a>>);

pub(super) struct CurveReader<'a> {
    context: &'a Context,
    blocks: BlockReader,
}

impl<'a> CurveReader<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self { context, blocks: BlockReader::default() }
    }
}

impl<'a> Curve<'a> {
    pub fn of(branch: &'a Branch, name: &'a str) -> Self {
        let stored = branch.segments.iter().filter_map(|segment| {
            let series = segment.index.series.get(name)?;
            let (first, last) = (series.total.first_step, series.total.last_step);
            (first <= last).then_some(Piece { source: Source::Stored(segment, name, series), first, last })
        });
        let stored: Vec<_> = stored.collect();
        // A save logs its own metrics, so they need not be looked for among the points.
        let is_logged = |step| stored.iter().any(|piece| (piece.first..=piece.last).contains(&step));
        let scores =
            branch.scores.get(name).into_iter().flatten().filter(|(it, is_late)| *is_late || !is_logged(it.step));
        let scores = scores.map(|&(it, _)| Piece { source: Source::Checkpoint(it), first: it.step, last: it.step });
        Self(scores.chain(stored.iter().copied()).collect())
    }

    pub fn joined(curves: impl Iterator<Item = Self>) -> Self {
        Self(curves.flat_map(|curve| curve.0).collect())
    }

    pub fn within(&self, first: u64, last: u64) -> Self {
        let cut =
            self.0.iter().map(|piece| Piece { first: piece.first.max(first), last: piece.last.min(last), ..*piece });
        Self(cut.filter(|piece| piece.first <= piece.last).collect())
    }

    /// Bounds on its steps, if it may have any.
    pub fn steps(&self) -> Option<(u64, u64)> {
        self.0
            .iter()
            .map(|piece| (piece.first, piece.last))
            .reduce(|one, other| (one.0.min(other.0), one.1.max(other.1)))
    }

    /// The ranges of steps that several pieces may have, in order.
    fn shared_steps(&self) -> Vec<(u64, u64)> {
        let mut ranges: Vec<_> = self.0.iter().map(|piece| (piece.first, piece.last)).collect();
        ranges.sort_unstable();
        let (mut shared, mut reach) = (Vec::<(u64, u64)>::new(), None);
        for (first, last) in ranges {
            if let Some(end) = reach.filter(|reach| first <= *reach).map(|reach: u64| reach.min(last)) {
                match shared.last_mut().filter(|before| first <= before.1) {
                    Some(before) => before.1 = before.1.max(end),
                    None => shared.push((first, end)),
                }
            }
            reach = reach.max(Some(last));
        }
        shared
    }

    /// All its points, in rows whose first and last steps are at most `width` apart.
    pub fn rows(&self, reader: &mut CurveReader, width: u64) -> Result<Vec<Row>> {
        let (shared, mut rows, mut contested) = (self.shared_steps(), Vec::new(), Vec::new());
        for &Piece { source, first, last } in &self.0 {
            let (mut cursor, mut next) = (Cursor::new(source), Some(first));
            let overlaps = shared[shared.partition_point(|range| range.1 < first)..].iter();
            for &(from, to) in overlaps.take_while(|range| range.0 <= last) {
                if let Some(next) = next.filter(|next| *next < from) {
                    cursor.read(reader, (next, from - 1), width, &mut rows)?;
                }
                cursor.read(reader, (from.max(first), to.min(last)), 0, &mut contested)?;
                next = to.checked_add(1);
            }
            if let Some(next) = next.filter(|next| *next <= last) {
                cursor.read(reader, (next, last), width, &mut rows)?;
            }
        }
        contested.reverse();
        contested.sort_by_key(|row| row.first_step);
        contested.dedup_by_key(|row| row.first_step);
        rows.append(&mut contested);
        rows.sort_by_key(|row| row.first_step);
        Ok(rows)
    }

    /// All its points as one row, and the last value. It reads no block of a piece that is whole, or was asked before.
    pub fn sum(&self, reader: &mut CurveReader) -> Result<Option<(Row, f64)>> {
        let mut pieces = self.0.clone();
        pieces.sort_by_key(|piece| piece.first);
        if !pieces.is_sorted_by(|one, next| one.last < next.first) {
            return self.read_sum(reader);
        }
        let sums = pieces.into_iter().filter_map(|piece| piece.sum(reader).transpose());
        let sums: Vec<_> = sums.collect::<Result<_>>()?;
        Ok(sums.into_iter().reduce(|(so_far, _), (row, last)| (so_far.join(row), last)))
    }

    fn read_sum(&self, reader: &mut CurveReader) -> Result<Option<(Row, f64)>> {
        let Some(total) = self.rows(reader, u64::MAX)?.into_iter().reduce(Row::join) else { return Ok(None) };
        let last = self.within(total.last_step, total.last_step).rows(reader, 0)?.pop();
        Ok(Some((total, last.map_or(f64::NAN, |row| row.mean))))
    }
}

impl Piece<'_> {
    fn sum(self, reader: &mut CurveReader) -> Result<Option<(Row, f64)>> {
        let (segment, name, series) = match self.source {
            Source::Checkpoint(point) => return Ok(Some((point.into(), point.value))),
            Source::Stored(segment, name, series) => (segment, name, series),
        };
        if (self.first, self.last) == (series.total.first_step, series.total.last_step) {
            return Ok(Some((series.total, series.last)));
        }
        let key = (name.to_owned(), self.first, self.last);
        if let Some(known) = lock(&segment.sums).get(&key) {
            return Ok(*known);
        }
        let sum = Curve(vec![self]).read_sum(reader)?;
        let mut sums = lock(&segment.sums);
        if sums.len() == MAX_SUMS {
            sums.clear();
        }
        sums.insert(key, sum);
        Ok(sum)
    }
}

/// Reads a source from its first step to its last, and decodes each block once.
struct Cursor<'a> {
    source: Source<'a>,
    /// For each level, the position of the block that was read last, and its rows unless it is damaged.
    decoded: Vec<Option<(usize, Option<Vec<Row>>)>>,
}

impl<'a> Cursor<'a> {
    fn new(source: Source<'a>) -> Self {
        Self { source, decoded: Vec::new() }
    }

    fn read(&mut self, reader: &mut CurveReader, steps: (u64, u64), width: u64, out: &mut Vec<Row>) -> Result<()> {
        match self.source {
            Source::Checkpoint(point) => out.push(point.into()),
            Source::Stored(.., series) if fits(&series.total, steps, width) => out.push(series.total),
            Source::Stored(.., series) => {
                self.decoded.resize(series.levels.len(), None);
                let level = if width == 0 { 0 } else { series.levels.len().saturating_sub(1) };
                self.read_level(reader, level, steps, width, out)?;
            }
        }
        Ok(())
    }

    fn read_level(
        &mut self,
        reader: &mut CurveReader,
        level: usize,
        (first, last): (u64, u64),
        width: u64,
        out: &mut Vec<Row>,
    ) -> Result<()> {
        let Source::Stored(segment, _, series) = self.source else { return Ok(()) };
        let Some(blocks) = series.levels.get(level) else { return Ok(()) };
        let from = blocks.partition_point(|block| block.last_step < first);
        for (position, block) in blocks.iter().enumerate().skip(from).take_while(|(_, block)| block.first_step <= last)
        {
            let rows = match self.decoded[level].take().filter(|(known, _)| *known == position) {
                Some((_, rows)) => rows,
                None => {
                    let rows = split_damage(segment.rows(&*reader.context.storage, &mut reader.blocks, level, block))?;
                    // A coarse level holds nothing that the one below does not.
                    if let (Err(damage), 0) = (&rows, level) {
                        warn_of_damage(reader.context, damage);
                    }
                    rows.ok()
                }
            };
            let mut look_closer = |from: u64, to: u64, out: &mut Vec<Row>| match level.checked_sub(1) {
                Some(finer) => self.read_level(reader, finer, (from.max(first), to.min(last)), width, out),
                None => Ok(()),
            };
            match &rows {
                None => look_closer(block.first_step, block.last_step, out)?,
                Some(rows) => {
                    let wanted = rows[rows.partition_point(|row| row.last_step < first)..].iter();
                    for row in wanted.take_while(|row| row.first_step <= last) {
                        if fits(row, (first, last), width) {
                            out.push(*row);
                        } else {
                            look_closer(row.first_step, row.last_step, out)?;
                        }
                    }
                }
            }
            self.decoded[level] = Some((position, rows));
        }
        Ok(())
    }
}

fn fits(row: &Row, (first, last): (u64, u64), width: u64) -> bool {
    first <= row.first_step && row.last_step <= last && row.last_step.wrapping_sub(row.first_step) <= width
}

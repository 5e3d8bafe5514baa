//! A segment: an index, and then blocks of points and of coarser rows, each with a checksum of its own.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::block::{BlockReader, BlockWriter, Point, Row};
use super::{Branch, SaveMark, SegmentName};
use crate::codec::Encoder;
use crate::schema::envelope::{self, Magic};
use crate::storage::Storage;
use crate::util::error::{Error, Result, split_damage};
use crate::util::id::checksum;

const MAGIC: &Magic = b"TKEEPHIS";

const POINTS_IN_BLOCK: usize = 4096;
const ROWS_IN_BLOCK: usize = 1024;

/// How many points a row of the first coarse level joins, and how many rows one of each further level does.
const POINTS_IN_ROW: usize = 64;
const ROWS_IN_ROW: usize = 16;

/// So much is read with the first request. It is all of a small segment, and the index of most others.
const HEAD: u64 = 16 << 10;

/// What a segment holds, decoded.
#[derive(Default)]
pub(crate) struct Contents {
    /// `None` only where a repair has saved nothing.
    pub branch: Option<Branch>,
    pub saves: Vec<SaveMark>,
    /// In the order in which they were logged.
    pub points: BTreeMap<String, Vec<Point>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Index {
    pub branch: Option<Branch>,
    pub saves: Vec<SaveMark>,
    pub series: BTreeMap<String, Series>,
}

/// The points of one name, by step.
#[derive(Serialize, Deserialize)]
pub(crate) struct Series {
    pub total: Row,
    pub last: f64,
    /// The blocks of the points themselves, and then those of ever coarser rows.
    pub levels: Vec<Vec<Block>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(from = "[u64; 6]", into = "[u64; 6]")]
pub(crate) struct Block {
    pub first_step: u64,
    pub last_step: u64,
    count: u64,
    /// From the end of the index.
    offset: u64,
    length: u64,
    checksum: u64,
}

impl From<[u64; 6]> for Block {
    fn from([first_step, last_step, count, offset, length, checksum]: [u64; 6]) -> Self {
        Self { first_step, last_step, count, offset, length, checksum }
    }
}

impl From<Block> for [u64; 6] {
    fn from(Block { first_step, last_step, count, offset, length, checksum }: Block) -> Self {
        [first_step, last_step, count, offset, length, checksum]
    }
}

impl Contents {
    /// Adds what was logged after it.
    pub fn append(&mut self, later: Self) {
        self.branch = later.branch.or(self.branch.take());
        self.saves.extend(later.saves);
        for (name, points) in later.points {
            self.points.entry(name).or_default().extend(points);
        }
    }

    /// Of several points at one step, the last stays.
    pub fn encode(self) -> Result<Vec<u8>> {
        let (mut encoder, mut blocks, mut series) = (Encoder::new()?, Vec::new(), BTreeMap::new());
        let mut writer = BlockWriter { encoder: &mut encoder, out: &mut blocks };
        for (name, mut points) in self.points {
            if !points.is_sorted_by(|one, next| one.step < next.step) {
                points.reverse();
                points.sort_by_key(|point| point.step);
                points.dedup_by_key(|point| point.step);
            }
            series.extend(write_series(&mut writer, &points)?.map(|written| (name, written)));
        }
        let index = envelope::seal(MAGIC, &Index { branch: self.branch, saves: self.saves, series })?;
        Ok([&(index.len() as u32).to_le_bytes()[..], &index, &blocks].concat())
    }
}

fn write_series(writer: &mut BlockWriter, points: &[Point]) -> Result<Option<Series>> {
    let Some(last) = points.last() else { return Ok(None) };
    let mut levels = vec![write_level(writer, points, POINTS_IN_BLOCK, BlockWriter::points)?];
    let mut rows = join_each(points, POINTS_IN_ROW);
    while rows.len() > 1 {
        levels.push(write_level(writer, &rows, ROWS_IN_BLOCK, BlockWriter::rows)?);
        rows = join_each(&rows, ROWS_IN_ROW);
    }
    Ok(rows.pop().map(|total| Series { total, last: last.value, levels }))
}

fn join_each<T: Copy + Into<Row>>(items: &[T], count: usize) -> Vec<Row> {
    items.chunks(count).filter_map(|some| some.iter().map(|&item| item.into()).reduce(Row::join)).collect()
}

fn write_level<'a, T: Copy + Into<Row>>(
    writer: &mut BlockWriter<'a>,
    items: &[T],
    in_block: usize,
    write: fn(&mut BlockWriter<'a>, &[T]) -> Result<()>,
) -> Result<Vec<Block>> {
    let block = |items: &[T]| {
        let offset = writer.out.len();
        write(writer, items)?;
        let bytes = &writer.out[offset..];
        Ok(Block {
            first_step: items[0].into().first_step,
            last_step: items[items.len() - 1].into().last_step,
            count: items.len() as u64,
            offset: offset as u64,
            length: bytes.len() as u64,
            checksum: checksum(bytes),
        })
    };
    items.chunks(in_block).map(block).collect()
}

/// The parts of series that readers have asked for, by name and steps: their row and last value, if they have points.
type Sums = HashMap<(String, u64, u64), Option<(Row, f64)>>;

/// A stored segment whose index has been read. A file that is gone is `NotFound`, since a merge may have replaced it.
pub(crate) struct Segment {
    pub name: SegmentName,
    pub key: String,
    pub index: Index,
    pub size: u64,
    blocks_from: u64,
    /// The first bytes of the file, or all.
    head: Vec<u8>,
    pub sums: Mutex<Sums>,
}

impl Segment {
    pub fn open(storage: &dyn Storage, directory: &str, name: SegmentName, size: u64) -> Result<Self> {
        let key = name.key(directory);
        let mut head = read_range(storage, &key, 0, size.min(HEAD))?;
        if let Some(end) = index_end(&head).filter(|end| (head.len() as u64 + 1..=size).contains(end)) {
            head = read_range(storage, &key, 0, end)?;
        }
        Self::parse(name, key, size, head)
    }

    /// Reads the whole file, so that no block takes another request.
    pub fn read(storage: &dyn Storage, directory: &str, name: SegmentName) -> Result<Self> {
        let key = name.key(directory);
        let bytes = storage.read(&key)?.ok_or_else(|| gone(&key))?;
        Self::parse(name, key, bytes.len() as u64, bytes)
    }

    fn parse(name: SegmentName, key: String, size: u64, head: Vec<u8>) -> Result<Self> {
        let blocks_from = index_end(&head).unwrap_or(0);
        let index = envelope::open(MAGIC, head.get(4..blocks_from as usize).unwrap_or_default(), &key)?.body;
        Ok(Self { name, key, index, size, blocks_from, head, sums: Mutex::default() })
    }

    /// The file, if it was [read](Self::read) whole.
    pub fn bytes(&self) -> &[u8] {
        &self.head
    }

    pub fn rows(
        &self,
        storage: &dyn Storage,
        reader: &mut BlockReader,
        level: usize,
        block: &Block,
    ) -> Result<Vec<Row>> {
        let damaged = || Error::damaged(format!("{} has a block that fails its checksum", self.key));
        let start = self.blocks_from.saturating_add(block.offset);
        let end = start.saturating_add(block.length);
        if end > self.size || block.count > POINTS_IN_BLOCK as u64 {
            return Err(damaged());
        }
        let fetched;
        let bytes = match self.head.get(start as usize..end as usize) {
            Some(bytes) => bytes,
            None => {
                fetched = read_range(storage, &self.key, start, block.length)?;
                &fetched
            }
        };
        if checksum(bytes) != block.checksum {
            return Err(damaged());
        }
        let decode = if level == 0 { BlockReader::points } else { BlockReader::rows };
        decode(reader, bytes, block.count as usize).ok_or_else(damaged)
    }

    /// Checks every block. Returns what is sound, and a message about the rest if there is any.
    pub fn contents(&self, storage: &dyn Storage) -> Result<(Contents, Option<Error>)> {
        let Index { branch, saves, series } = &self.index;
        let mut contents = Contents { branch: branch.clone(), saves: saves.clone(), points: BTreeMap::new() };
        let (mut reader, mut lost) = (BlockReader::default(), None);
        for (name, Series { levels, .. }) in series {
            let points = contents.points.entry(name.clone()).or_default();
            for (level, block) in levels.iter().enumerate().flat_map(|(at, all)| all.iter().map(move |one| (at, one))) {
                match split_damage(self.rows(storage, &mut reader, level, block))? {
                    Ok(rows) if level == 0 => points.extend(rows.iter().map(Row::point)),
                    Ok(_) => {}
                    Err(_) => {
                        *lost.get_or_insert(0) += if level == 0 { block.count.min(POINTS_IN_BLOCK as u64) } else { 0 }
                    }
                }
            }
        }
        let damage = |lost| Error::damaged(format!("{} fails its checksum, so {lost} points are lost", self.key));
        Ok((contents, lost.map(damage)))
    }
}

fn index_end(head: &[u8]) -> Option<u64> {
    Some(4 + u64::from(u32::from_le_bytes(*head.first_chunk()?)))
}

fn read_range(storage: &dyn Storage, key: &str, offset: u64, length: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    match storage.read_at(key, offset, &mut bytes)? {
        true => Ok(bytes),
        false if storage.stat(key)?.is_some() => Err(Error::damaged(format!("{key} is too short"))),
        false => Err(gone(key)),
    }
}

fn gone(key: &str) -> Error {
    Error::not_found(format!("{key} went away while it was read")).hint("try again")
}

//! Points, the rows that sum them up, and the blocks of columns that hold either.

use serde::{Deserialize, Serialize};

use crate::codec::{Decoder, Encoder, Use};
use crate::tree::Dtype;
use crate::util::error::Result;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Point {
    pub step: u64,
    pub value: f64,
    /// In milliseconds.
    pub time: i64,
}

/// One or more points that follow each other. `min`, `max` and `mean` are of the finite values.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Row {
    pub first_step: u64,
    pub last_step: u64,
    pub count: u64,
    pub not_finite: u64,
    /// Of the last point.
    pub time: i64,
    pub min: f64,
    pub max: f64,
    /// For a single point, this is its value, finite or not.
    pub mean: f64,
}

impl From<Point> for Row {
    fn from(Point { step, value, time }: Point) -> Self {
        let (not_finite, bound) = if value.is_finite() { (0, value) } else { (1, f64::NAN) };
        Self { first_step: step, last_step: step, count: 1, not_finite, time, min: bound, max: bound, mean: value }
    }
}

impl Row {
    /// The point of a row that has only one.
    pub fn point(&self) -> Point {
        Point { step: self.last_step, value: self.mean, time: self.time }
    }

    /// This row and the one after it, as one.
    pub fn join(self, next: Self) -> Self {
        let finite = |row: &Self| row.count.saturating_sub(row.not_finite) as f64;
        let mean = match (finite(&self), finite(&next)) {
            (0.0, 0.0) => f64::NAN,
            (_, 0.0) => self.mean,
            (0.0, _) => next.mean,
            // A sum could overflow, and a weighted mean cannot.
            (own, other) => self.mean * (own / (own + other)) + next.mean * (other / (own + other)),
        };
        Self {
            first_step: self.first_step,
            count: self.count.saturating_add(next.count),
            not_finite: self.not_finite.saturating_add(next.not_finite),
            min: self.min.min(next.min),
            max: self.max.max(next.max),
            mean,
            ..next
        }
    }
}

pub(super) struct BlockWriter<'a> {
    pub encoder: &'a mut Encoder,
    pub out: &'a mut Vec<u8>,
}

impl BlockWriter<'_> {
    pub fn points(&mut self, points: &[Point]) -> Result<()> {
        self.integers(points, |point| point.step)?;
        self.integers(points, |point| point.time as u64)?;
        self.floats(points, |point| point.value)
    }

    pub fn rows(&mut self, rows: &[Row]) -> Result<()> {
        self.integers(rows, |row| row.first_step)?;
        self.integers(rows, |row| row.last_step)?;
        self.integers(rows, |row| row.count)?;
        self.integers(rows, |row| row.not_finite)?;
        self.integers(rows, |row| row.time as u64)?;
        self.floats(rows, |row| row.min)?;
        self.floats(rows, |row| row.max)?;
        self.floats(rows, |row| row.mean)
    }

    /// Steps and times rise evenly, so their differences are small and repeat.
    fn integers<T>(&mut self, items: &[T], field: impl Fn(&T) -> u64) -> Result<()> {
        let mut before = items.first().map_or(0, &field);
        self.out.extend(before.to_le_bytes());
        let zigzag = |item: &T| {
            let difference = field(item).wrapping_sub(std::mem::replace(&mut before, field(item))) as i64;
            ((difference << 1) ^ (difference >> 63)) as u64
        };
        let words: Vec<u64> = items.iter().map(zigzag).collect();
        let (dtype, raw) = match words.iter().max().unwrap_or(&0) {
            ..0x100 => ("uint8", narrow::<1>(&words)),
            0x100..0x1_0000 => ("uint16", narrow::<2>(&words)),
            0x1_0000..0x1_0000_0000 => ("uint32", narrow::<4>(&words)),
            _ => ("uint64", narrow::<8>(&words)),
        };
        self.column(Dtype::named(dtype)?, &raw)
    }

    fn floats<T>(&mut self, items: &[T], field: impl Fn(&T) -> f64) -> Result<()> {
        let values = || items.iter().map(&field);
        if values().all(|value| f64::from(value as f32).to_bits() == value.to_bits()) {
            self.column(Dtype::FLOAT32, &Vec::from_iter(values().flat_map(|value| (value as f32).to_le_bytes())))
        } else {
            self.column(Dtype::FLOAT64, &Vec::from_iter(values().flat_map(f64::to_le_bytes)))
        }
    }

    fn column(&mut self, dtype: Dtype, raw: &[u8]) -> Result<()> {
        let (codec, stored) = self.encoder.encode(dtype, raw)?;
        self.out.extend([dtype.size() as u8, codec]);
        self.out.extend((stored.len() as u32).to_le_bytes());
        self.out.extend_from_slice(stored);
        Ok(())
    }
}

fn narrow<const WIDTH: usize>(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| std::array::from_fn::<u8, WIDTH, _>(|byte| word.to_le_bytes()[byte])).collect()
}

/// Decodes blocks one after another, reusing its memory. Each method returns `None` for malformed bytes.
#[derive(Default)]
pub(crate) struct BlockReader {
    decoder: Decoder,
    raw: Vec<u8>,
}

impl BlockReader {
    pub(super) fn points(&mut self, mut bytes: &[u8], count: usize) -> Option<Vec<Row>> {
        let (steps, times) = (self.integers(&mut bytes, count)?, self.integers(&mut bytes, count)?);
        let values = self.floats(&mut bytes, count)?;
        Some((0..count).map(|at| Point { step: steps[at], value: values[at], time: times[at] as i64 }.into()).collect())
    }

    pub(super) fn rows(&mut self, mut bytes: &[u8], count: usize) -> Option<Vec<Row>> {
        let mut integers = || self.integers(&mut bytes, count);
        let (first, last, counts, not_finite, times) =
            (integers()?, integers()?, integers()?, integers()?, integers()?);
        let mut floats = || self.floats(&mut bytes, count);
        let (min, max, mean) = (floats()?, floats()?, floats()?);
        let row = |at: usize| Row {
            first_step: first[at],
            last_step: last[at],
            count: counts[at],
            not_finite: not_finite[at],
            time: times[at] as i64,
            min: min[at],
            max: max[at],
            mean: mean[at],
        };
        Some((0..count).map(row).collect())
    }

    fn integers(&mut self, bytes: &mut &[u8], count: usize) -> Option<Vec<u64>> {
        let (first, rest) = bytes.split_first_chunk()?;
        *bytes = rest;
        let mut words: Vec<u64> = match self.column(bytes, count)? {
            1 => self.raw.iter().map(|&byte| byte.into()).collect(),
            2 => self.raw.as_chunks().0.iter().map(|&word| u16::from_le_bytes(word).into()).collect(),
            4 => self.raw.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word).into()).collect(),
            _ => self.raw.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect(),
        };
        let mut value = u64::from_le_bytes(*first);
        for word in &mut words {
            value = value.wrapping_add((*word >> 1) ^ (*word & 1).wrapping_neg());
            *word = value;
        }
        Some(words)
    }

    fn floats(&mut self, bytes: &mut &[u8], count: usize) -> Option<Vec<f64>> {
        match self.column(bytes, count)? {
            4 => Some(self.raw.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word).into()).collect()),
            8 => Some(self.raw.as_chunks().0.iter().map(|&word| f64::from_le_bytes(word)).collect()),
            _ => None,
        }
    }

    /// Decodes the next column into `raw`, and returns its width.
    fn column(&mut self, bytes: &mut &[u8], count: usize) -> Option<u8> {
        let (&[width @ (1 | 2 | 4 | 8), codec], rest) = bytes.split_first_chunk()? else { return None };
        let (length, rest) = rest.split_first_chunk()?;
        let (stored, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        *bytes = rest;
        self.raw.resize(count * usize::from(width), 0);
        self.decoder.decode(codec, stored, &mut self.raw, Use::AtOnce).ok().map(|()| width)
    }
}

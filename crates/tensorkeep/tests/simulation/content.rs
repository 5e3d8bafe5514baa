//! Small checkpoints that say what they should hold. They draw on few chunks, so that they share many.

use tensorkeep::{Checkpoint, Details, Dtype, Reader, Result, State, Store, Value};

use crate::random::Random;

/// The elements in a piece, of two bytes each.
pub const ELEMENTS: u64 = 400;

/// A slot, and a version of it. Versions of one slot differ little, so that compaction makes differences of them.
pub type Piece = (u8, u8);

pub fn bytes_of((slot, version): Piece) -> Vec<u8> {
    let mut noise = Random(slot.into());
    let element = |index| (noise.next() as u16).wrapping_add(if index % 16 == 0 { version.into() } else { 0 });
    (0..ELEMENTS).map(element).flat_map(u16::to_le_bytes).collect()
}

/// The pieces of each tensor.
#[derive(Debug, Clone, PartialEq)]
pub struct Recipe(pub Vec<Vec<Piece>>);

impl Recipe {
    /// One tensor for each slot, in these versions.
    pub fn of(versions: &[u8]) -> Self {
        Self((0..).zip(versions).map(|(slot, &version)| vec![(slot, version)]).collect())
    }

    pub fn random(random: &mut Random) -> Self {
        Self::of(&Vec::from_iter((0..=random.below(3)).map(|_| random.below(5) as u8)))
    }

    pub fn state(&self) -> (State, Vec<Vec<u8>>) {
        let (mut state, dtype) = (State::default(), Dtype::named("uint16").unwrap());
        let tensor = |pieces: &Vec<Piece>| state.add_tensor(dtype, &[ELEMENTS * pieces.len() as u64]).unwrap();
        let tensors = Value::List(self.0.iter().map(tensor).collect());
        state.tree = Value::dict([("recipe", Value::Str(serde_json::to_string(&self.0).unwrap())), ("w", tensors)]);
        (state, self.0.iter().map(|pieces| pieces.iter().copied().flat_map(bytes_of).collect()).collect())
    }

    pub fn save(&self, store: &Store, run: &str) -> Result<Checkpoint> {
        let (state, mut bytes) = self.state();
        store.save(run, &state, &mut bytes, Details::default())
    }

    /// What the checkpoint says it holds.
    pub fn stated_by(reader: &Reader) -> Self {
        let Some(Value::Str(text)) = reader.state().tree.get("recipe") else { panic!("the tree is wrong") };
        Self(serde_json::from_str(text).unwrap())
    }

    /// Panics at a wrong byte.
    pub fn read_tensor(&self, reader: &Reader, tensor: usize) -> Result<()> {
        let expected = self.0[tensor].iter().copied().flat_map(bytes_of);
        reader.tensor(tensor).map(|bytes| assert!(bytes.into_iter().eq(expected), "tensor {tensor} has wrong bytes"))
    }

    pub fn read(reader: &Reader) -> Result<Self> {
        let recipe = Self::stated_by(reader);
        (0..recipe.0.len()).try_for_each(|tensor| recipe.read_tensor(reader, tensor)).map(|()| recipe)
    }
}

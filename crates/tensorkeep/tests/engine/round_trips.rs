//! What goes in comes out, and equal data is stored once.

use std::collections::BTreeMap;

use tensorkeep::{
    CHUNK_SIZE, Details, Dtype, ErrorKind, MAX_DEPTH, Piece, Result, Source, State, Store, Tagged, Target, Value,
};

use crate::support::*;

fn one_tensor(dtype: Dtype, bytes: usize) -> State {
    let mut state = State::default();
    state.tree = state.add_tensor(dtype, &[(bytes / dtype.size()) as u64]).unwrap();
    state
}

fn save_tree(store: &Store, tree: Value) -> Result<Value> {
    store.save("run", &State { tree, ..State::default() }, &mut [b""; 0], Details::default())?;
    Ok(store.reader("run")?.state().tree.clone())
}

#[test]
fn every_dtype_keeps_its_shape_and_bits() {
    let (mut state, mut bytes, mut items) = (State::default(), Vec::new(), Vec::new());
    for &dtype in Dtype::all() {
        for shape in [&[][..], &[0, 3], &[7, 101]] {
            items.push(state.add_tensor(dtype, shape).unwrap());
            let size = state.tensors.last().unwrap().size() as usize;
            bytes.push(noise(bytes.len() as u64, size).iter().map(|byte| byte & 0x83).collect::<Vec<_>>());
        }
    }
    (state.resume, state.tree) = (items[2].clone(), Value::List(items));
    let place = Place::new();
    let saved = place.open().save("run", &state, &mut bytes, Details::default()).unwrap();

    let reader = place.open().reader("run").unwrap();
    assert_eq!((reader.state(), reader.checkpoint().unwrap()), (&state, &saved));
    assert!((0..bytes.len()).all(|tensor| reader.tensor(tensor).unwrap() == bytes[tensor]));
    assert!(place.open().verify().unwrap().ok);
}

#[test]
fn plain_values_keep_their_types_and_bits() {
    let store = Place::new();
    let tagged = Tagged { tag: "set".into(), value: Value::List(vec![]), attrs: [("a".into(), Value::None)].into() };
    let tree = Value::Tuple(vec![
        Value::Dict(vec![(Value::Int(i64::MIN), Value::Bool(true)), (Value::None, Value::Str("none".into()))]),
        Value::Bytes(vec![0, 255]),
        Value::Float(1.0),
        Value::Tagged(Box::new(tagged)),
    ]);
    assert_eq!(save_tree(&store.open(), tree.clone()).unwrap(), tree);
    for bits in [0x7ff0_0000_dead_beef, (-0.0f64).to_bits()] {
        let back = save_tree(&store.open(), Value::Float(f64::from_bits(bits))).unwrap();
        assert!(matches!(back, Value::Float(number) if number.to_bits() == bits));
    }
}

#[test]
fn the_deepest_tree_that_saves_also_loads() {
    let in_dict = |inner| Value::dict([("key", inner)]);
    let in_attrs = |inner| {
        let attrs = BTreeMap::from([("key".into(), inner)]);
        Value::Tagged(Box::new(Tagged { tag: "tag".into(), value: Value::None, attrs }))
    };
    let place = Place::new();
    for wrap in [in_dict, in_attrs] {
        let tree = (0..MAX_DEPTH).fold(Value::Int(1), |inner, _| wrap(inner));
        assert_eq!(save_tree(&place.open(), tree.clone()).unwrap(), tree);
        assert_eq!(kind_of(save_tree(&place.open(), wrap(tree))), ErrorKind::Unsupported);
    }
}

/// Lends one tensor in pieces of one length, a few to a call.
struct Pieces<'a>(&'a [u8], usize);

impl Source for Pieces<'_> {
    fn lend(&mut self, _: &[usize], take: &mut dyn FnMut(&[Piece]) -> Result<()>) -> Result<()> {
        let pieces: Vec<_> = self.0.chunks(self.1).map(|bytes| Piece { tensor: 0, bytes }).collect();
        pieces.chunks(pieces.len().div_ceil(5)).try_for_each(take)
    }
}

#[test]
fn pieces_of_any_length_give_the_same_chunks() {
    let (place, bytes) = (Place::new(), noise(0, 2 * CHUNK_SIZE + 12));
    let state = one_tensor(Dtype::UINT8, bytes.len());
    for length in [7, 4099, CHUNK_SIZE - 1, CHUNK_SIZE, CHUNK_SIZE + 1, bytes.len()] {
        place.open().save("run", &state, &mut Pieces(&bytes, length), Details::default()).unwrap();
        assert!(place.open().reader("run").unwrap().tensor(0).unwrap() == bytes);
        assert_eq!(place.keys("packs").len(), 1);
    }
}

#[test]
fn a_source_with_the_wrong_number_of_bytes_commits_nothing() {
    let place = Place::new();
    for size in [0, 99, 101] {
        let saved = place.open().save("run", &one_tensor(Dtype::UINT8, 100), &mut [vec![1; size]], Details::default());
        assert_eq!(kind_of(saved), ErrorKind::Invalid);
    }
    assert!(held(&place.open()).is_empty() && place.keys("packs").is_empty());
}

#[test]
fn any_range_of_a_tensor_can_be_read_by_itself() {
    let (place, bytes) = (Place::new(), noise(0, 2 * CHUNK_SIZE + 12));
    place.open().save("run", &one_tensor(Dtype::FLOAT32, bytes.len()), &mut [&bytes], Details::default()).unwrap();
    let reader = place.open().reader("run").unwrap();
    let read = |offset: usize, length| {
        let mut part = vec![0; length];
        reader.read(vec![Target { tensor: 0, offset: offset as u64, bytes: &mut part }]).map(|()| part)
    };
    for (offset, length) in [(0, 0), (3, 5), (CHUNK_SIZE - 1, 2), (1, 2 * CHUNK_SIZE), (bytes.len() - 1, 1)] {
        assert!(read(offset, length).unwrap() == bytes[offset..][..length]);
    }
    assert_eq!(kind_of(read(bytes.len(), 1)), ErrorKind::Invalid);
    assert_eq!(kind_of(read(usize::MAX, 2)), ErrorKind::Invalid);
    assert_eq!(kind_of(reader.tensor(1)), ErrorKind::Invalid);

    place.flip(&place.only("packs"), 100, 0);
    assert!(read(CHUNK_SIZE, 9).unwrap() == bytes[CHUNK_SIZE..][..9]);
    assert_eq!(kind_of(read(CHUNK_SIZE - 1, 9)), ErrorKind::Damaged);
}

#[test]
fn a_state_that_spans_several_packs_comes_back() {
    // On a disk, so that one test goes through real syncs.
    let directory = tempfile::tempdir().unwrap();
    let (store, bytes) = (Store::open(directory.path().join("ünï/cödé")).unwrap(), noise(0, 40 * CHUNK_SIZE));
    store.save("run", &one_tensor(Dtype::UINT8, bytes.len()), &mut [&bytes], Details::default()).unwrap();
    assert!(directory.path().join("ünï/cödé/packs").read_dir().unwrap().count() > 1);
    assert!(store.reader("run").unwrap().tensor(0).unwrap() == bytes);
}

#[test]
fn equal_data_is_stored_once_across_tensors_runs_and_dtypes() {
    let place = store_of(&[("a", &[1, 2, 1])]);
    assert!(place.bytes_in("packs") < 3 * SIZE as u64);
    let added = save(&place.open(), "b", &[2, 1, 3]).unwrap().added as usize;
    assert!((SIZE..2 * SIZE).contains(&added), "{added}");

    place.open().save("c", &one_tensor(Dtype::FLOAT32, SIZE), &mut [noise(1, SIZE)], Details::default()).unwrap();
    assert_eq!(place.keys("packs").len(), 2);
    assert_eq!(place.open().reader("c").unwrap().tensor(0).unwrap(), noise(1, SIZE));

    place.open().remove(&["a", "c"]).unwrap();
    assert_recovers(&place);
    assert_eq!(load(&place.open(), "b").unwrap(), [2, 1, 3]);
}

//! Seeded property tests. `fuzz/` searches further.

use std::sync::LazyLock;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use tensorkeep::formats::Format;
use tensorkeep::{Dtype, ErrorKind, State, Value};

use crate::support::{counting, legacy, npy, open, read, tensors, torch, view, write, zip};

static SAMPLES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let mut state = State::default();
    let (first, second) = (state.add_tensor(Dtype::FLOAT16, &[2, 3]), state.add_tensor(Dtype::INT64, &[]));
    state.tree = Value::dict([("first", first.unwrap()), ("second", second.unwrap())]);
    let written = |format| write(format, &state, &[counting(6), counting(4)]);
    let records = npy("[('a', '>i2', (2,)), ('b', '<U1')]", "(3,)", &counting(12));
    let deflated = zip(&[("a.npy", &records)], true);
    let strided = legacy(&view(9, 1, &[2, 3], &[1, 2]), 9);
    vec![written(Format::Torch), written(Format::Npz), deflated, written(Format::Safetensors), records, strided]
});

fn plain_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::None),
        any::<bool>().prop_map(Value::Bool),
        (any::<i64>(), 0..64).prop_map(|(number, shift)| Value::Int(number >> shift)),
        any::<f64>().prop_map(Value::Float),
        any::<String>().prop_map(Value::Str),
        any::<Vec<u8>>().prop_map(Value::Bytes),
    ];
    leaf.prop_recursive(3, 20, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::List),
            vec(inner.clone(), 0..4).prop_map(Value::Tuple),
            vec(inner, 0..4).prop_map(|items| Value::Dict((0..).map(Value::Int).zip(items).collect())),
        ]
    })
}

fn tensor_kinds() -> impl Strategy<Value = Vec<(&'static str, Vec<u64>)>> {
    vec((select(&["uint8", "float16", "uint32", "float64", "complex64"][..]), vec(0..4u64, 0..4)), 1..5)
}

proptest! {
    #![proptest_config(Config { cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn plain_values_survive_torch(tree in plain_value()) {
        let state = State { tree, ..State::default() };
        let file = open(&write(Format::Torch, &state, &[])).unwrap();
        prop_assert_eq!(file.state(), &state);
    }

    #[test]
    fn tensors_survive_and_are_segments(format in select(&[Format::Torch, Format::Safetensors, Format::Npz][..]), kinds in tensor_kinds()) {
        let mut state = State::default();
        let add = |(dtype, shape): &(&str, Vec<u64>)| state.add_tensor(Dtype::named(dtype).unwrap(), shape).unwrap();
        state.tree = Value::List(kinds.iter().map(add).collect());
        let data: Vec<Vec<u8>> = (0..).zip(&state.tensors).map(|(i, tensor)| (0..tensor.size()).map(|n| (n + i) as u8).collect()).collect();
        let bytes = write(format, &state, &data);
        let file = open(&bytes).unwrap();
        prop_assert_eq!((file.format(), &file.state().tensors, &tensors(&file).unwrap()), (format, &state.tensors, &data));

        let mut cut: Vec<_> = file.segments().iter().map(|cut| &bytes[cut.offset as usize..][..cut.length as usize]).collect();
        let mut wanted: Vec<_> = data.iter().filter(|data| !data.is_empty()).collect();
        cut.sort();
        wanted.sort();
        prop_assert_eq!(cut, wanted);
    }

    #[test]
    fn any_range_of_any_view_has_the_right_elements(
        dimensions in vec((1..5u64, 0..9u64), 0..5), first in 0..9u64, ends in any::<[Index; 2]>(), scale in select(&[1, 1, 1, 7][..]),
    ) {
        let (shape, strides): (Vec<_>, Vec<_>) = dimensions.iter().map(|&(length, stride)| (length, stride * scale)).unzip();
        let positions = shape.iter().zip(&strides).fold(vec![first], |outer, (&length, &stride)| {
            outer.iter().flat_map(|start| (0..length).map(move |index| start + index * stride)).collect()
        });
        let wanted: Vec<_> = positions.iter().flat_map(|&position| (position as u16).to_le_bytes()).collect();
        let mut ends = ends.map(|end| end.index(wanted.len() + 1));
        ends.sort();
        let file = open(&torch(&view(700, first, &shape, &strides), 700)).unwrap();
        prop_assert_eq!(read(&file, 0, ends[0] as u64, (ends[1] - ends[0]) as u64).unwrap(), &wanted[ends[0]..ends[1]]);
    }

    #[test]
    fn a_truncated_file_is_damaged(sample in any::<Index>(), length in any::<Index>()) {
        let sample = sample.get(&SAMPLES);
        let error = open(&sample[..length.index(sample.len())]).err().unwrap();
        // The first bytes of a legacy file's magic number could be any text.
        prop_assert!(error.is_damage() || (sample[0] == b'L' && length.index(sample.len()) < 27), "{}", error);
    }

    #[test]
    fn a_changed_file_never_panics_and_a_changed_zip_is_never_misread(
        sample in any::<Index>(), changes in vec(any::<(Index, u8)>(), 1..4),
    ) {
        let sample = sample.get(&SAMPLES);
        let mut changed = sample.clone();
        for (place, byte) in changes {
            *place.get_mut(&mut changed) = byte;
        }
        let contents = |bytes| open(bytes).and_then(|file| Ok((tensors(&file)?, file.state().clone())));
        match contents(&changed) {
            Ok(found) if sample.starts_with(b"PK") => prop_assert_eq!(found, contents(sample).unwrap()),
            Ok((data, state)) => prop_assert_eq!(data.concat().len() as u64, state.size()),
            Err(error) => prop_assert!(matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Unsupported), "{}", error),
        }
    }
}

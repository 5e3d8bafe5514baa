//! Checkpoints that several ranks write in parts.

use proptest::prelude::*;
use tensorkeep::{
    CHUNK_SIZE, Details, Dtype, ErrorKind, Extent, Portion, RankWriter, Region, Result, Sharding, State, Store, Target,
    Value, WritePlan, WriteResult,
};

use crate::support::*;

/// One rank, with the bytes of its blocks.
struct Rank(RankWriter, Vec<Vec<u8>>);

impl Rank {
    fn new(store: &Store, state: &State, bytes: &[Vec<u8>], holdings: &[Sharding], rank: usize, count: usize) -> Self {
        let share = WritePlan::split(state.clone(), holdings, rank, count).unwrap();
        let block = |Portion { tensor, extent }: &Portion| match extent {
            Extent::Bytes(range) => bytes[*tensor][range.start as usize..range.end as usize].to_vec(),
            Extent::Region(region) => cut_out(&bytes[*tensor], state.tensors[*tensor].shape(), region),
        };
        let blocks = share.portions().iter().map(block).collect();
        Self(RankWriter::new(store, share).unwrap(), blocks)
    }

    fn write(&mut self) -> Result<WriteResult> {
        WriteResult::from_bytes(&self.0.write(&mut self.1)?.to_bytes()?)
    }
}

/// Element by element, each of two bytes.
fn cut_out(bytes: &[u8], shape: &[u64], Region { start, shape: lengths }: &Region) -> Vec<u8> {
    let offsets = (0..shape.len()).fold(vec![0], |outer: Vec<u64>, axis| {
        let along = |offset: u64| (0..lengths[axis]).map(move |index| offset * shape[axis] + start[axis] + index);
        outer.into_iter().flat_map(along).collect()
    });
    offsets.into_iter().flat_map(|offset| [bytes[2 * offset as usize], bytes[2 * offset as usize + 1]]).collect()
}

fn one_tensor(shape: &[u64]) -> (State, Vec<Vec<u8>>) {
    let mut state = State::default();
    state.tree = Value::dict([("w", state.add_tensor(Dtype::named("int16").unwrap(), shape).unwrap())]);
    let bytes = noise(1, state.size() as usize);
    (state, vec![bytes])
}

/// Saves a tensor of which each rank holds one of the `shards`, and returns its bytes.
fn save_sharded(store: &Store, shape: &[u64], shards: Vec<Region>) -> Result<Vec<u8>> {
    let ((state, mut bytes), count) = (one_tensor(shape), shards.len());
    let write = |(rank, shard)| Rank::new(store, &state, &bytes, &[Sharding::Shards(vec![shard])], rank, count).write();
    let parts = shards.into_iter().enumerate().map(write).collect::<Result<Vec<_>>>()?;
    store.commit_parts("run", &parts, Details::default())?.unwrap();
    Ok(bytes.remove(0))
}

fn read_region(store: &Store, region: &Region) -> Result<Vec<u8>> {
    let mut bytes = vec![0; 2 * region.shape.iter().product::<u64>() as usize];
    let portion = Portion { tensor: 0, extent: Extent::Region(region.clone()) };
    store.reader("run")?.read_portions(vec![(portion, Some(&mut bytes))]).map(|()| bytes)
}

fn region(start: &[u64], shape: &[u64]) -> Region {
    Region { start: start.to_vec(), shape: shape.to_vec() }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn any_box_and_any_bytes_are_read_from_any_shards(
        axes in prop::collection::vec((1..6u64, any::<[u8; 3]>()), 1..4),
        ends in any::<[u16; 2]>(),
    ) {
        let shape: Vec<u64> = axes.iter().map(|(length, _)| *length).collect();
        let (mut shards, mut wanted) = (vec![region(&[], &[])], region(&[], &[]));
        for &(length, numbers) in &axes {
            let [cut, from, to] = numbers.map(|number| u64::from(number) % (length + 1));
            let halves = |shard: &Region| [(0, cut), (cut, length - cut)]
                .map(|(start, length)| region(&[&shard.start[..], &[start]].concat(), &[&shard.shape[..], &[length]].concat()));
            shards = shards.iter().flat_map(halves).collect();
            wanted.start.push(from.min(to));
            wanted.shape.push(from.abs_diff(to));
        }
        let place = Place::new();
        let bytes = save_sharded(&place.open(), &shape, shards).unwrap();
        prop_assert_eq!(read_region(&place.open(), &wanted).unwrap(), cut_out(&bytes, &shape, &wanted));

        let [from, to] = ends.map(|end| usize::from(end) % (bytes.len() + 1));
        let mut stretch = vec![0; from.abs_diff(to)];
        let target = Target { tensor: 0, offset: from.min(to) as u64, bytes: &mut stretch };
        place.open().reader("run").unwrap().read(vec![target]).unwrap();
        prop_assert_eq!(&stretch, &bytes[from.min(to)..from.max(to)]);
    }
}

#[test]
fn shards_of_several_chunks_are_read_across() {
    let (place, shape) = (Place::new(), [600, 2001]);
    let shards = vec![region(&[0, 0], &[600, 1001]), region(&[0, 1001], &[600, 1000])];
    let bytes = save_sharded(&place.open(), &shape, shards).unwrap();
    assert!(place.open().reader("run").unwrap().tensor(0).unwrap() == bytes);
    let across = region(&[500, 900], &[100, 200]);
    assert!(read_region(&place.open(), &across).unwrap() == cut_out(&bytes, &shape, &across));
    assert_eq!(kind_of(read_region(&place.open(), &region(&[599, 0], &[2, 1]))), ErrorKind::Invalid);
}

#[test]
fn gaps_and_overlaps_are_refused() {
    let place = Place::new();
    // The last has as many elements as the tensor.
    for (start, length, fault) in [(3, 1, "hold 3 of its 4"), (1, 3, "overlap"), (1, 2, "overlap")] {
        let error =
            save_sharded(&place.open(), &[4], vec![region(&[0], &[2]), region(&[start], &[length])]).unwrap_err();
        assert!(error.message().contains("w: ") && error.message().contains(fault), "{error}");
    }
    let (state, bytes) = one_tensor(&[CHUNK_SIZE as u64]);
    let first = Rank::new(&place.open(), &state, &bytes, &[Sharding::Divisible], 0, 2).write().unwrap();
    assert_eq!(kind_of(place.open().commit_parts("run", &[first], Details::default())), ErrorKind::Invalid);
    assert!(held(&place.open()).is_empty());
}

#[test]
fn packs_in_another_store_are_refused() {
    let (places, (state, bytes)) = ([Place::new(), Place::new()], one_tensor(&[CHUNK_SIZE as u64]));
    let write =
        |rank: usize| Rank::new(&places[rank].open(), &state, &bytes, &[Sharding::Divisible], rank, 2).write().unwrap();
    let error = places[0].open().commit_parts("run", &[write(0), write(1)], Details::default()).unwrap_err();
    assert!(error.message().contains("rank 1 does not see the same store"), "{error}");
}

#[test]
fn one_of_512_ranks_opens_only_its_own_pack() {
    let (place, shape) = (Place::new(), [512, 100]);
    let rows: Vec<_> = (0..512).map(|rank| region(&[rank, 0], &[1, 100])).collect();
    let bytes = save_sharded(&place.open(), &shape, rows.clone()).unwrap();
    let (store, trace) = place.traced();
    assert_eq!(read_region(&store, &rows[300]).unwrap(), cut_out(&bytes, &shape, &rows[300]));
    let requests =
        trace.lock().unwrap().iter().filter(|one| one.contains("packs/") || one.contains("manifests/")).count();
    assert!(place.keys("packs").len() == 512 && requests <= 4, "{requests}");
}

#[test]
fn clean_up_at_any_point_costs_only_another_round() {
    let (state, bytes) = state_of(&[1, 2, 3]);
    let start = store_of(&[("old", &[1, 2, 9])]);
    at_every_point(&start, |place, point| {
        let store = point.racing(place, |rival| {
            rival.remove(&["old"]).unwrap();
            rival.gc().unwrap();
        });
        let holdings = |rank: usize| {
            let own = |(index, tensor)| Vec::from_iter((index % 2 == rank).then(|| Region::whole(tensor)));
            state.tensors.iter().enumerate().map(own).map(Sharding::Shards).collect::<Vec<_>>()
        };
        let rank = |rank: usize| {
            let writer = RankWriter::new(&store, WritePlan::split(state.clone(), &holdings(rank), rank, 2).unwrap());
            Rank(writer.unwrap(), bytes.iter().skip(rank).step_by(2).cloned().collect())
        };
        let mut ranks = [rank(0), rank(1)];
        let mut round = |_| {
            store.commit_parts("run", &ranks.each_mut().map(|rank| rank.write().unwrap()), Details::default()).unwrap()
        };
        assert!((0..2).find_map(&mut round).is_some());
        assert_eq!(load(&place.open(), "run").unwrap(), [1, 2, 3]);
        assert_intact(place);
    });
}

#[test]
fn a_retirement_that_only_a_summary_covers_is_not_missed() {
    let (place, (state, bytes)) = (store_of(&[("old", &[1])]), state_of(&[1, 2]));
    let mut rank = Rank::new(&place.open(), &state, &bytes, &[Sharding::Divisible, Sharding::Divisible], 0, 1);
    let part = rank.write().unwrap();
    let other = place.open();
    other.remove(&["old"]).and_then(|_| other.gc()).unwrap();
    save(&other, "other", &[7]).unwrap();
    (0..100).for_each(|number| drop(other.pin("other", number % 2 == 0).unwrap()));
    let committer = place.open();
    assert!(committer.commit_parts("run", &[part], Details::default()).unwrap().is_none());
    committer.commit_parts("run", &[rank.write().unwrap()], Details::default()).unwrap().unwrap();
    assert_eq!(load(&place.open(), "run").unwrap(), [1, 2]);
}

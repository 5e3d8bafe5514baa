//! Loading: checked, parallel reads straight into the caller's memory.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock};

use crate::catalog::Checkpoint;
use crate::chunks::Context;
use crate::chunks::decode::ChunkDecoder;
use crate::chunks::locate::{self, Copies, in_no_pack};
use crate::chunks::pack_cache::OpenPack;
use crate::chunks::slices::{ChunkSlice, chunk_slices};
use crate::codec::{self, Use, grow};
use crate::schema::layout::{manifest_key, pack_key};
use crate::schema::manifest::{Contents, Manifest, PER_TENSOR};
use crate::schema::pack::{self, StoredChunk};
use crate::schema::purge;
use crate::storage::Scratch;
use crate::storage::cache::ranges::{CachedRead, RANGE_SIZE, RangeCache};
use crate::tree::{Extent, Portion, State, Target};
use crate::util::error::{Error, ErrorKind, Result, split_damage};
use crate::util::headroom;
use crate::util::id::{Digest, Id};
use crate::util::parallel::{Task, threads_for, threads_with_disk};
use crate::util::process::lock;
use crate::util::watch::Watcher;

const BYTES_PER_WORKER: u64 = 2 << 20;

/// Small chunks that lie side by side are fetched together, up to this many bytes.
const READ_SIZE: u64 = 1 << 20;

/// From a remote store, fetching this many unwanted bytes between two chunks costs less than another request.
const REMOTE_GAP: u64 = 256 << 10;

/// The tensors of a checkpoint's manifest, read on request. Those of a files checkpoint are the segments of its files.
#[derive(Clone)]
pub(crate) struct CheckpointReader {
    context: Context,
    shared: Arc<Shared>,
    may_use_cache: bool,
}

struct Shared {
    checkpoint: Checkpoint,
    contents: Contents,
    packs: Vec<Id>,
    /// The packs that the manifest does not mention. Chunks have moved into them since the save.
    later_packs: Vec<Id>,
    copies: OnceLock<Copies>,
    /// Opened by the first read, and shared so that it sees a load in batches as one.
    cache: OnceLock<Result<Option<RangeCache>>>,
}

/// Takes whole chunks, where there is no memory to fill.
pub(super) trait Outlet: Sync {
    /// Has `decode` put the chunk with this tensor and number at the start of a buffer.
    fn fill(&self, chunk: (usize, usize), decode: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()>;
}

/// One chunk to read.
struct ChunkRequest<'a> {
    tensor: usize,
    /// Its position among the tensor's chunks.
    number: usize,
    hash: Digest,
    size: usize,
    /// Offsets in the chunk, each with the memory to fill from there. If there are none, the chunk is only checked.
    into: Vec<(usize, &'a mut [u8])>,
    /// It takes the place of `into`.
    outlet: Option<&'a dyn Outlet>,
    failure: Option<Error>,
}

/// One request to the storage.
struct Span<'a, 'b> {
    pack: &'b OpenPack,
    chunks: Vec<(StoredChunk, ChunkRequest<'a>)>,
}

#[derive(Default)]
struct Worker {
    chunk_decoder: ChunkDecoder,
    stored: Scratch,
    raw: Vec<u8>,
}

impl CheckpointReader {
    pub fn open(context: &Context, reference: &str) -> Result<Self> {
        loop {
            let (checkpoint, content) = context.read(|catalog| {
                let saved = catalog.resolve(reference)?;
                Ok((catalog.view(saved), saved.held_content()?.clone()))
            })?;
            let contents = match content.manifests[..] {
                [manifest] => Manifest::read(&*context.storage, &manifest).and_then(Manifest::into_contents),
                _ => Err(Error::too_new("it has several manifests, which this version cannot load")),
            };
            let is_held =
                || context.read(|catalog| Ok(catalog.checkpoints.get(&checkpoint.id).is_some_and(|saved| saved.held)));
            match contents {
                Ok(contents) => {
                    let (packs, (copies, cache)) = (content.packs.iter().copied().collect(), Default::default());
                    let first: HashSet<_> = contents.first_packs.iter().collect();
                    let later_packs = content.packs.iter().filter(|pack| !first.contains(pack)).copied().collect();
                    return Ok(Self {
                        context: context.clone(),
                        shared: Arc::new(Shared { checkpoint, contents, packs, later_packs, copies, cache }),
                        may_use_cache: context.storage.is_remote(),
                    });
                }
                // The checkpoint was dropped just now, so the ref is resolved again.
                Err(error) if error.is_damage() && !is_held()? => {}
                Err(error) => return Err(explain(error, &checkpoint.label())),
            }
        }
    }

    /// The same checkpoint, reporting to `watcher`.
    #[must_use]
    pub fn watched(&self, watcher: Arc<dyn Watcher>) -> Self {
        Self { context: self.context.watched(watcher), ..self.clone() }
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        &self.shared.checkpoint
    }

    pub fn state(&self) -> &State {
        &self.shared.contents.state
    }

    pub fn contents(&self) -> &Contents {
        &self.shared.contents
    }

    /// Fills the `targets`, and reads nothing else. After an error some are filled and some are not.
    pub fn read(&self, targets: Vec<Target>) -> Result<()> {
        let portion = |Target { tensor, offset, bytes }| {
            let extent = Extent::Bytes(offset..offset.saturating_add(bytes.len() as u64));
            (Portion { tensor, extent }, Some(bytes))
        };
        self.fetch("loading", self.requests(targets.into_iter().map(portion))?)
    }

    /// Fails if reading these tensors would, and needs no memory for them.
    pub fn check(&self, tensors: &[usize]) -> Result<()> {
        let whole = |&tensor: &usize| {
            let size = self.state().tensors.get(tensor).map_or(0, |tensor| tensor.size());
            (Portion { tensor, extent: Extent::Bytes(0..size) }, None)
        };
        self.fetch("checking", self.requests(tensors.iter().map(whole))?)
    }

    /// Fails unless the whole checkpoint can be read from the store itself, without the cache.
    pub fn check_whole(self) -> Result<()> {
        let tensors = Vec::from_iter(0..self.state().tensors.len());
        Self { may_use_cache: false, ..self }.check(&tensors)
    }

    /// Whether a checkpoint is intact, and needs no file that a purge may soon delete. If not, it is worth a new copy.
    pub fn is_safely_held(context: &Context, id: Id) -> Result<bool> {
        let checked = Self::open(context, &id.to_string()).and_then(|stored| {
            let keys = context.peek(|catalog| {
                let content = catalog.checkpoints.get(&id).and_then(|saved| saved.content.clone());
                let manifests = content.iter().flat_map(|content| &content.manifests).map(|one| manifest_key(one.name));
                let packs = stored.shared.packs.iter().filter(|pack| catalog.packs.contains_key(pack));
                Vec::from_iter(manifests.chain(packs.map(|&pack| pack_key(pack))))
            });
            for key in keys {
                if purge::is_old_or_gone(&*context.storage, &key)? {
                    return Ok(false);
                }
            }
            stored.check_whole().map(|()| true)
        });
        match checked {
            Err(error) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::NotFound) => Ok(false),
            checked => checked,
        }
    }

    /// Reads the portions that come with memory, and checks the others.
    pub fn read_portions(&self, portions: Vec<(Portion, Option<&mut [u8]>)>) -> Result<()> {
        self.fetch("loading", self.requests(portions.into_iter())?)
    }

    /// Gives `outlet` each chunk that the portions overlap.
    pub(super) fn read_to_outlet(&self, portions: Vec<Portion>, outlet: &dyn Outlet) -> Result<()> {
        let mut requests = self.requests(portions.into_iter().map(|portion| (portion, None)))?;
        requests.iter_mut().for_each(|request| request.outlet = Some(outlet));
        self.fetch("loading", requests)
    }

    pub(super) fn watcher(&self) -> &dyn Watcher {
        &*self.context.watcher
    }

    /// Makes one request for each chunk, however many portions overlap it.
    fn requests<'a>(
        &self,
        portions: impl Iterator<Item = (Portion, Option<&'a mut [u8]>)>,
    ) -> Result<Vec<ChunkRequest<'a>>> {
        let contents = self.contents();
        headroom::count(portions.size_hint().0 * PER_TENSOR)?;
        let (mut requests, mut positions) = (Vec::new(), HashMap::new());
        for (portion, mut bytes) in portions {
            portion.check(&contents.state.tensors, bytes.as_deref())?;
            for ChunkSlice { number, chunk_size: size, skip, length, .. } in chunk_slices(contents, &portion) {
                let tensor = portion.tensor;
                let position = *positions.entry((tensor, number)).or_insert_with(|| {
                    let hash = contents.chunks[tensor][number];
                    let (into, outlet) = (Vec::new(), None);
                    requests.push(ChunkRequest { tensor, number, hash, size, into, outlet, failure: None });
                    requests.len() - 1
                });
                let piece = bytes.as_mut().and_then(|rest| rest.split_off_mut(..length));
                requests[position].into.extend(piece.map(|piece| (skip, piece)));
            }
        }
        Ok(requests)
    }

    /// The few packs that should hold `requests`, if the manifest tells and most chunks have not moved since.
    fn likely_packs(&self, requests: &[ChunkRequest]) -> Option<Vec<Id>> {
        let Shared { contents, packs, later_packs, .. } = &*self.shared;
        if later_packs.len() > packs.len() / 2 {
            return None;
        }
        let hinted = requests.iter().map(|request| contents.home_of(request.tensor, request.number));
        let hinted = hinted.collect::<Option<HashSet<Id>>>()?;
        let mut likely: Vec<Id> = hinted.iter().copied().filter(|pack| packs.binary_search(pack).is_ok()).collect();
        if likely.len() < hinted.len() {
            likely.extend(later_packs);
        }
        Some(likely)
    }

    /// Tries the packs that the checkpoint had when it was opened, then those it has now, then all that there are.
    fn fetch(&self, task: &'static str, mut requests: Vec<ChunkRequest>) -> Result<()> {
        if requests.is_empty() {
            return Ok(());
        }
        headroom::count(requests.len() * PER_TENSOR)?;
        let total = requests.iter().map(|request| request.size as u64).sum();
        let task = Task::new(&*self.context.watcher, task, total);
        if let Some(likely) = self.likely_packs(&requests) {
            requests = self.fetch_from(&task, &Copies::in_packs(&self.context, &likely)?, requests)?;
            if requests.is_empty() {
                return Ok(());
            }
        }
        let copies = match self.shared.copies.get() {
            Some(copies) => copies,
            None => Copies::in_packs(&self.context, &self.shared.packs)
                .map(|copies| self.shared.copies.get_or_init(|| copies))?,
        };
        requests = self.fetch_from(&task, copies, requests)?;
        if requests.is_empty() {
            return Ok(());
        }
        locate::search(&self.context, self.checkpoint().id, |copies| {
            requests = self.fetch_from(&task, copies, std::mem::take(&mut requests))?;
            Ok(requests.iter().map(|request| request.hash).collect())
        })?;
        let Some(first) = requests.into_iter().next() else { return Ok(()) };
        let path = self.shared.contents.path_of(first.tensor);
        Err(explain(first.failure.unwrap_or_else(in_no_pack), &format!("{path} from {}", self.checkpoint().label())))
    }

    /// Tries each copy of each chunk in turn. Returns the requests that none satisfied.
    fn fetch_from<'a>(
        &self,
        task: &Task,
        copies: &Copies,
        mut requests: Vec<ChunkRequest<'a>>,
    ) -> Result<Vec<ChunkRequest<'a>>> {
        let mut unsatisfied = Vec::new();
        for choice in 0.. {
            let mut found = Vec::new();
            for mut request in requests {
                match copies.of(request.hash).nth(choice) {
                    Some((pack, chunk)) => found.push((&**pack, chunk, request)),
                    None => {
                        request.failure = request.failure.or_else(|| copies.unreadable.clone());
                        unsatisfied.push(request);
                    }
                }
            }
            if found.is_empty() {
                break;
            }
            let bytes = found.iter().map(|(_, _, request)| request.size as u64).sum();
            let cache = self.cache()?.map(|cache| cache.begin(bytes));
            let spans = spans(found, self.context.storage.is_remote());
            let threads = threads_with_disk(bytes, threads_for(bytes, BYTES_PER_WORKER));
            let threads = headroom::threads(self.context.readers(threads).min(spans.len()));
            let mut workers: Vec<_> = (0..threads).map(|_| Worker::default()).collect();
            let failed = Mutex::new(Vec::new());
            // A disk reads ahead for a worker that stays in one pack. Shorter stretches let the workers end together.
            let most = if self.context.storage.is_remote() { 1 } else { spans.len().div_ceil(4 * threads.max(1)) };
            let mut spans = spans.into_iter().peekable();
            let stretches = std::iter::from_fn(|| {
                let name = spans.peek()?.pack.name;
                Some(Vec::from_iter(std::iter::from_fn(|| spans.next_if(|span| span.pack.name == name)).take(most)))
            });
            task.run(&mut workers, stretches, |worker, stretch| {
                stretch.into_iter().map(|span| self.read_span(worker, span, copies, cache, &failed)).sum()
            })?;
            requests = std::mem::take(&mut lock(&failed));
        }
        Ok(unsatisfied)
    }

    fn cache(&self) -> Result<Option<&RangeCache>> {
        if !self.may_use_cache {
            return Ok(None);
        }
        let opened = self.shared.cache.get_or_init(|| RangeCache::open(self.state().size()));
        opened.as_ref().map(Option::as_ref).map_err(Clone::clone)
    }

    /// Reads the stored bytes of `chunks` into `buffer`. Returns whether they came from the store, not the cache.
    fn fill(&self, name: Id, chunks: &[StoredChunk], buffer: &mut [u8], cache: Option<CachedRead>) -> Result<bool> {
        let start = chunks.first().map_or(0, |chunk| chunk.offset);
        let range = cache.map(|cache| cache.claim(name, start, &*self.context.watcher)).transpose()?.flatten();
        let is_valid = |buffer: &[u8]| {
            chunks.iter().all(|chunk| {
                chunk.check(name, &buffer[(chunk.offset - start) as usize..][..chunk.length as usize]).is_ok()
            })
        };
        if range.as_ref().is_some_and(|range| range.read(start, buffer)) && is_valid(buffer) {
            return Ok(false);
        }
        pack::read_exactly(&*self.context.storage, name, start, buffer)?;
        if let Some(range) = range {
            range.write(start, buffer);
        }
        Ok(true)
    }

    fn read_span<'a>(
        &self,
        worker: &mut Worker,
        span: Span<'a, '_>,
        copies: &Copies,
        cache: Option<CachedRead>,
        failed: &Mutex<Vec<ChunkRequest<'a>>>,
    ) -> Result<u64> {
        let start = span.chunks.first().map_or(0, |(chunk, _)| chunk.offset);
        let end = span.chunks.iter().map(|(chunk, _)| chunk.end()).max().unwrap_or(0);
        let (Span { pack, chunks }, length) = (span, (end - start) as usize);
        worker.stored.reserve(length)?;
        if self.context.storage.is_remote() {
            // The response is first buffered in memory of its own.
            headroom::count(length)?;
        }
        // Where the bytes begin, and whether they came from the store itself.
        let read = split_damage(if cache.is_some() {
            let rows: Vec<_> = chunks.iter().map(|(chunk, _)| *chunk).collect();
            self.fill(pack.name, &rows, worker.stored.first(length), cache).map(|is_fresh| (0, is_fresh))
        } else {
            let range = self.context.storage.read_bulk(&pack_key(pack.name), start, length, &mut worker.stored);
            range.and_then(|range| Ok((range.ok_or_else(|| pack::missing(pack.name))?.start, true)))
        })?;
        let first = read.as_ref().map_or(0, |(first, _)| *first);
        let buffer = &worker.stored.first(first + length)[first..];
        let mut done = 0;
        for (chunk, mut request) in chunks {
            let stored = &buffer[(chunk.offset - start) as usize..][..chunk.length as usize];
            let checked = read.clone().and_then(|_| chunk.check(pack.name, stored)).and_then(|()| {
                let Some(base) = chunk.base else { return Ok(()) };
                let fetch =
                    |pack, base: &StoredChunk, buffer: &mut [u8]| self.fill(pack, &[*base], buffer, cache).map(drop);
                worker.chunk_decoder.fetch_base(base.hash, copies.bases_of(&chunk), fetch).map(drop)
            });
            let outcome = checked.and_then(|()| match (request.outlet, &mut request.into[..]) {
                (Some(outlet), _) => outlet.fill((request.tensor, request.number), &mut |buffer| {
                    worker.chunk_decoder.decode(&chunk, stored, &mut buffer[..request.size], Use::Later)
                }),
                (_, []) if codec::is_known(chunk.codec) => Ok(()),
                (_, []) => Err(Error::too_new(format!("a chunk uses the unknown codec {}", chunk.codec))),
                (_, [(_, into)]) if into.len() == request.size => {
                    worker.chunk_decoder.decode(&chunk, stored, into, Use::Later)
                }
                (_, pieces) => {
                    let raw = grow(&mut worker.raw, request.size)?;
                    worker.chunk_decoder.decode(&chunk, stored, raw, Use::AtOnce)?;
                    pieces.iter_mut().for_each(|(skip, into)| into.copy_from_slice(&raw[*skip..][..into.len()]));
                    Ok(())
                }
            });
            // A read from the cache does not show whether the store's copy is intact, which a save needs to know.
            if !matches!(read, Ok((_, false))) {
                pack.note(chunk.hash, outcome.is_ok());
            }
            match split_damage(outcome)? {
                Ok(()) => done += request.size as u64,
                Err(damage) => lock(failed).push(ChunkRequest { failure: Some(damage), ..request }),
            }
        }
        Ok(done)
    }
}

/// Sorts the reads by pack and offset, and merges those of neighbouring chunks.
fn spans<'a, 'b>(mut found: Vec<(&'b OpenPack, StoredChunk, ChunkRequest<'a>)>, is_remote: bool) -> Vec<Span<'a, 'b>> {
    found.sort_by_key(|(pack, chunk, _)| (pack.name, chunk.offset));
    let mut spans: Vec<Span> = Vec::new();
    for (pack, chunk, request) in found {
        let continues = |span: &&mut Span| {
            let (first, last) = (&span.chunks[0].0, &span.chunks[span.chunks.len() - 1].0);
            let is_near = match is_remote {
                true => {
                    chunk.offset <= last.end() + REMOTE_GAP && chunk.offset / RANGE_SIZE == first.offset / RANGE_SIZE
                }
                false => last.end() == chunk.offset && chunk.end() - first.offset <= READ_SIZE,
            };
            span.pack.name == pack.name && is_near
        };
        match spans.last_mut().filter(continues) {
            Some(span) => span.chunks.push((chunk, request)),
            None => spans.push(Span { pack, chunks: vec![(chunk, request)] }),
        }
    }
    spans
}

fn explain(error: Error, what: &str) -> Error {
    let error = error.context(format!("cannot read {what}"));
    if error.is_damage() { error.hint("`tensorkeep verify` shows which checkpoints are intact") } else { error }
}

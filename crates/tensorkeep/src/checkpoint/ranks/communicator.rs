//! How ranks come to one decision, over a transport that the caller brings.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::util::error::{Error, ErrorKind, Result, catch_panic};

/// A connection between all ranks, which serves one exchange at a time. Rank 0 decides.
pub trait Communicator {
    /// The rank of this process.
    fn rank(&self) -> usize;

    /// Sends a message from each rank to rank 0, which returns them in rank order. The others return none.
    ///
    /// On rank 0 it fails if a rank is gone, but only after hearing all the others.
    fn gather(&self, message: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// Sends the message of rank 0 to all ranks that are still connected.
    fn broadcast(&self, message: Vec<u8>) -> Result<Vec<u8>>;
}

/// Gathers a report from each rank, and gives all the result of `decide` on rank 0. That also sees any rank's failure.
///
/// Damage makes the ranks fall back to another checkpoint, so any other failure takes precedence over it.
pub(crate) fn agree<M: Serialize + DeserializeOwned, D: Serialize + DeserializeOwned>(
    communicator: &dyn Communicator,
    report: Result<M>,
    decide: impl FnOnce(Result<Vec<M>>) -> Result<D>,
) -> Result<D> {
    let own_failure = report.as_ref().err().cloned();
    let gathered = communicator.gather(pack(&report.map_err(|error| attribute_to_rank(communicator.rank(), error)))?);
    let decision = match gathered {
        Err(error) if communicator.rank() != 0 => Err(error),
        _ if communicator.rank() != 0 => receive(communicator),
        gathered => {
            let decision = catch_panic(|| decide(gathered.and_then(|messages| decode_reports(&messages))));
            // A commit stands even if the other ranks do not hear of it.
            let _ = send(communicator, &decision);
            decision
        }
    };
    decision.map_err(|error| own_failure.filter(|own| !own.is_damage() || error.is_damage()).unwrap_or(error))
}

fn decode_reports<M: DeserializeOwned>(messages: &[Vec<u8>]) -> Result<Vec<M>> {
    let reports: Vec<Result<M>> = messages.iter().map(|message| unpack(message)).collect::<Result<_>>()?;
    match reports.iter().filter_map(|report| report.as_ref().err()).find(|error| !error.is_damage()) {
        Some(error) => Err(error.clone()),
        None => reports.into_iter().collect(),
    }
}

/// Runs `find` on rank 0, and gives its result or its failure to every rank.
pub fn from_leader<D: Serialize + DeserializeOwned>(
    communicator: &dyn Communicator,
    find: impl FnOnce() -> Result<D>,
) -> Result<D> {
    if communicator.rank() != 0 {
        return receive(communicator);
    }
    let found = catch_panic(find);
    let sent = send(communicator, &found);
    found.and_then(|found| sent.map(|()| found))
}

fn send<D: Serialize>(communicator: &dyn Communicator, result: &Result<D>) -> Result<()> {
    communicator.broadcast(pack(&result.as_ref().map_err(|error| attribute_to_rank(0, error.clone())))?).map(drop)
}

fn receive<D: DeserializeOwned>(communicator: &dyn Communicator) -> Result<D> {
    unpack::<Result<D>>(&communicator.broadcast(Vec::new())?)?
}

fn attribute_to_rank(rank: usize, error: Error) -> Error {
    match error.kind() {
        ErrorKind::Interrupted => Error::new(ErrorKind::RankFailed, format!("rank {rank} was interrupted")),
        _ if rank == 0 && error.message().starts_with("rank ") => error,
        _ => error.context(format!("rank {rank}")),
    }
}

pub(super) fn pack(message: &impl Serialize) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(message).map_err(Error::internal)
}

pub(super) fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(|cause| {
        Error::new(ErrorKind::RankFailed, format!("cannot understand another rank: {cause}"))
            .hint("run one version of tensorkeep on all ranks")
    })
}

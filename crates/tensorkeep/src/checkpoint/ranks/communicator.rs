//! How ranks come to one decision, over a transport that the caller brings.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::util::error::{Error, ErrorKind, Result};

/// A connection between all ranks, which serves one save at a time. Rank 0 decides.
pub trait Communicator {
    /// The rank of this process.
    fn rank(&self) -> usize;

    /// Takes a message from each rank to rank 0, which gets them in order. The others get none.
    ///
    /// On rank 0 it fails if a rank is gone, but only after hearing all the others.
    fn gather(&self, message: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// Takes the message of rank 0 to all ranks that are still there.
    fn broadcast(&self, message: Vec<u8>) -> Result<Vec<u8>>;
}

/// Has rank 0 `decide` on what all ranks report. The failure of any rank is that of all.
pub(crate) fn agree<M: Serialize + DeserializeOwned, D: Serialize + DeserializeOwned>(
    communicator: &dyn Communicator,
    report: Result<M>,
    decide: impl FnOnce(Result<Vec<M>>) -> Result<D>,
) -> Result<D> {
    let own_failure = report.as_ref().err().cloned();
    let gathered = communicator.gather(pack(&report.map_err(|error| from_rank(communicator.rank(), error)))?);
    let decision = if communicator.rank() == 0 {
        let reports =
            gathered.and_then(|messages| messages.iter().map(|message| unpack::<Result<M>>(message)?).collect());
        let decision = crate::util::error::catch_panic(|| decide(reports));
        let for_others = decision.as_ref().map_err(|error| match error.kind() {
            ErrorKind::Interrupted => from_rank(0, error.clone()),
            _ => error.clone(),
        });
        // What is decided stands, whether or not the others hear of it.
        let _ = communicator.broadcast(pack(&for_others)?);
        decision
    } else {
        gathered.and_then(|_| unpack::<Result<D>>(&communicator.broadcast(Vec::new())?)?)
    };
    decision.map_err(|error| own_failure.unwrap_or(error))
}

fn from_rank(rank: usize, error: Error) -> Error {
    match error.kind() {
        ErrorKind::Interrupted => Error::new(ErrorKind::RankFailed, format!("rank {rank} was interrupted")),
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

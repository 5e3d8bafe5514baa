//! Ranks as threads, joined by a network in memory from which any of them can vanish.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use tensorkeep::{Communicator, Error, ErrorKind, ProcessGroup, Result};

/// Far longer than any step takes here, so a wait that reaches it is a hang.
const HANG: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Wires {
    /// By channel, sender and receiver.
    queues: HashMap<(&'static str, usize, usize), VecDeque<Vec<u8>>>,
    gone: Vec<usize>,
    has_hung: bool,
}

#[derive(Default)]
pub struct Network {
    wires: Mutex<Wires>,
    changed: Condvar,
}

impl Network {
    pub fn has_hung(&self) -> bool {
        self.wires.lock().unwrap().has_hung
    }
}

/// One rank's machine.
pub struct Node {
    network: Arc<Network>,
    rank: usize,
    size: usize,
    /// It dies after so many more messages and calls of the storage.
    calls_left: AtomicI64,
}

impl Node {
    pub fn new(network: &Arc<Network>, rank: usize, size: usize, dies_after: Option<usize>) -> Arc<Self> {
        let calls_left = dies_after.map_or(i64::MAX, |calls| calls as i64).into();
        Arc::new(Self { network: network.clone(), rank, size, calls_left })
    }

    /// Counts one call.
    pub fn is_alive(&self) -> bool {
        let is_alive = self.calls_left.fetch_sub(1, Relaxed) > 0;
        if !is_alive {
            self.disconnect();
        }
        is_alive
    }

    pub fn disconnect(&self) {
        self.network.wires.lock().unwrap().gone.push(self.rank);
        self.network.changed.notify_all();
    }

    fn send(&self, channel: &'static str, to: usize, message: Vec<u8>) {
        self.is_alive();
        let mut wires = self.network.wires.lock().unwrap();
        if !wires.gone.contains(&self.rank) {
            wires.queues.entry((channel, self.rank, to)).or_default().push_back(message);
            self.network.changed.notify_all();
        }
    }

    fn receive(&self, channel: &'static str, from: usize) -> Result<Vec<u8>> {
        let key = (channel, from, self.rank);
        let must_wait = |wires: &mut Wires| {
            wires.queues.get(&key).is_none_or(VecDeque::is_empty)
                && !wires.gone.iter().any(|rank| [from, self.rank].contains(rank))
        };
        let waited = self.network.changed.wait_timeout_while(self.network.wires.lock().unwrap(), HANG, must_wait);
        let (mut wires, wait) = waited.unwrap();
        wires.has_hung |= wait.timed_out();
        let message = wires.queues.get_mut(&key).and_then(VecDeque::pop_front);
        let lost = || Error::new(ErrorKind::RankFailed, format!("rank {} has lost rank {from}", self.rank));
        message.filter(|_| !wires.gone.contains(&self.rank)).ok_or_else(lost)
    }
}

pub struct Channel(pub Arc<Node>, pub &'static str);

impl Channel {
    pub fn maximum(&self, number: u64) -> Result<u64> {
        let read = |bytes: Vec<u8>| u64::from_le_bytes(bytes.try_into().unwrap());
        let largest = self.gather(number.to_le_bytes().into())?.into_iter().map(read).max();
        self.broadcast(largest.unwrap_or(0).to_le_bytes().into()).map(read)
    }
}

impl Communicator for Channel {
    fn rank(&self) -> usize {
        self.0.rank
    }

    fn gather(&self, message: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let Self(node, name) = self;
        if node.rank > 0 {
            node.send(name, 0, message);
            return Ok(Vec::new());
        }
        let others: Vec<_> = (1..node.size).map(|rank| node.receive(name, rank)).collect();
        [Ok(message)].into_iter().chain(others).collect()
    }

    fn broadcast(&self, message: Vec<u8>) -> Result<Vec<u8>> {
        let Self(node, name) = self;
        if node.rank > 0 {
            return node.receive(name, 0);
        }
        (1..node.size).for_each(|rank| node.send(name, rank, message.clone()));
        Ok(message)
    }
}

pub struct Group([Channel; 3]);

impl Group {
    pub fn of(node: &Arc<Node>) -> Arc<dyn ProcessGroup> {
        Arc::new(Self(["calls", "saves", "maximum"].map(|name| Channel(node.clone(), name))))
    }
}

impl ProcessGroup for Group {
    fn size(&self) -> usize {
        self.0[0].0.size
    }

    fn calls(&self) -> &dyn Communicator {
        &self.0[0]
    }

    fn saves(&self) -> &dyn Communicator {
        &self.0[1]
    }

    fn maximum(&self, number: u64) -> Result<u64> {
        self.0[2].maximum(number)
    }

    fn close(&self) {
        self.0[0].0.disconnect();
    }
}

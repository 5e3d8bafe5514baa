//! Lets one process run at a time, and chooses the next at each call of the storage.

use std::sync::{Condvar, Mutex, MutexGuard};

use crate::memory::{Fate, Memory};
use crate::random::Random;

pub struct Scheduler {
    memory: Memory,
    state: Mutex<State>,
    turns: Vec<Condvar>,
}

struct State {
    random: Random,
    turn: usize,
    /// For each process that has not ended, the number of the call before which it stands still.
    paused_until: Vec<Option<usize>>,
    crashed: Vec<bool>,
    /// One call in this many is followed by another process's.
    switching: usize,
    has_faults: bool,
    trace: Vec<String>,
}

impl State {
    /// If all stand still, the one whose pause ends first goes on.
    fn next_turn(&mut self) -> usize {
        let waits = |process: usize| Some((self.paused_until[process]?.saturating_sub(self.trace.len()), process));
        let waits: Vec<_> = (0..self.paused_until.len()).filter_map(waits).collect();
        let ready: Vec<_> = waits.iter().filter(|(wait, _)| *wait == 0).collect();
        if ready.is_empty() { waits.iter().min().map_or(0, |first| first.1) } else { self.random.pick(&ready).1 }
    }

    fn fate(&mut self, process: usize, kind: &str) -> Fate {
        let changes = matches!(kind, "create" | "delete" | "publish");
        self.crashed[process] |= self.has_faults && self.random.one_in(if changes { 40 } else { 600 });
        match kind {
            _ if self.crashed[process] => Fate::Failed,
            "create" | "delete" if self.has_faults && self.random.one_in(6) => {
                *self.random.pick(&[Fate::Unanswered, Fate::Late])
            }
            _ if self.has_faults && self.random.one_in(400) => Fate::Failed,
            _ => Fate::Done,
        }
    }
}

impl Scheduler {
    pub fn new(memory: Memory, processes: usize, mut random: Random) -> Self {
        let (switching, has_faults) = (*random.pick(&[2, 5, 20, 60]), random.one_in(2));
        let (paused_until, crashed) = (vec![Some(0); processes], vec![false; processes]);
        let state = State { random, turn: 0, paused_until, crashed, switching, has_faults, trace: Vec::new() };
        Self { memory, state: Mutex::new(state), turns: (0..processes).map(|_| Condvar::new()).collect() }
    }

    fn turn_of<'a>(&self, process: usize, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        self.turns[process].wait_while(state, |state| state.turn != process).unwrap()
    }

    fn hand_over(&self, state: &mut State) {
        state.turn = state.next_turn();
        self.turns[state.turn].notify_all();
    }

    /// Waits for the process's turn. Returns whether it had crashed, and so has to start anew.
    pub fn begin(&self, process: usize, what: &str) -> bool {
        let mut state = self.turn_of(process, self.state.lock().unwrap());
        state.trace.push(format!("{process} begins {what}"));
        std::mem::take(&mut state.crashed[process])
    }

    pub fn end(&self, process: usize) {
        let mut state = self.turn_of(process, self.state.lock().unwrap());
        state.paused_until[process] = None;
        self.hand_over(&mut state);
    }

    pub fn call(&self, process: usize, kind: &str, key: &str) -> Fate {
        // Nobody else can see these, and they come from threads that run side by side.
        if matches!(kind, "append" | "finish" | "release") {
            return Fate::Done;
        }
        let mut state = self.turn_of(process, self.state.lock().unwrap());
        // The worst time to stall is just before acting on what one has read.
        let stalls = state.random.one_in(if matches!(kind, "create" | "delete" | "publish") { 4 } else { 40 });
        if stalls {
            state.paused_until[process] = Some(state.trace.len() + state.random.below(600));
        }
        let switching = state.switching;
        if stalls || state.random.one_in(switching) {
            self.hand_over(&mut state);
            state = self.turn_of(process, state);
        }
        if state.random.one_in(100) && self.memory.shelf().land_one() {
            state.trace.push("a late request lands".into());
        }
        let fate = state.fate(process, kind);
        state.trace.push(format!("{process} {kind} {key}: {fate:?}"));
        fate
    }

    pub fn trace(&self) -> Vec<String> {
        self.state.lock().unwrap().trace.clone()
    }
}

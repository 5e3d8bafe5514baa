//! Every name that the first release exported. This file must go on compiling, so nothing in it may change.

#![allow(deprecated, dead_code, unused_imports)]

use tensorkeep::formats::{Bytes, DiskFile, Format, Segment, TensorFile, UNKNOWN, explain_unknown, write};
use tensorkeep::spell::{
    BRIEF, Outline, Tone, absence, brief, count, escape, escape_json, exact_time, kept, marks, metrics, optional,
    outline, rounded, size, time,
};
use tensorkeep::storage::{Creation, Directory, S3, Scratch, Stat, Storage, Sweep, Upload};
use tensorkeep::{
    Annotation, Attempt, AttemptRecord, Best, CHUNK_SIZE, Checkpoint, Collected, Compacted, Config, Details, Diff,
    Digest, Distance, Dtype, Due, Environment, Error, ErrorKind, Every, Exported, Extent, FORMAT_VERSION, FileEntry,
    Files, Filter, Holding, Id, Imported, JointSave, Keep, Kind, Labels, Lineage, MAX_DEPTH, Memory, Metrics, Mirror,
    Mode, ModelVersion, Opened, Options, PER_RANK, Part, PartWriter, PathKeep, Peers, Pending, Period, Piece, Portion,
    Reader, Reason, Region, Repaired, Report, Result, Resumed, Run, RunOverview, RunUsage, Savings, Share, Skipped,
    Snapshot, Source, SourceName, Standing, State, Status, Store, Tagged, Target, Tensor, TensorDiff, TrackOptions,
    Tracker, Transferred, Usage, Used, Value, ValueDiff, Verdict, VersionStatus, Watcher, catch_panic, run_name_for,
};

macro_rules! exist {
    ($($owner:ty: $($method:ident)*;)*) => { $($(let _ = <$owner>::$method;)*)* };
}

/// Never called: it only has to compile.
pub fn methods() {
    exist! {
        Attempt: begin_joint_save close decline follow follow_restore has_news has_unsaved id joint_tick plan_save
            position pull_from_mirror quick_tick reserve save save_in_background snapshot start step tick wait
            wait_for_mirror;
        Best: from_parts;
        Checkpoint: is_copied label;
        DiskFile: open;
        Dtype: all name named size;
        Environment: describe;
        Error: hint_text is_damage kind message storage;
        FileEntry: read_at;
        Files: at details digest entries from_handle place single size;
        Format: for_suffix name;
        Id: parse short;
        JointSave: pending run run_from;
        Keep: check last;
        Memory: address size;
        ModelVersion: label;
        Opened: checkpoint diff export files reader;
        Part: from_bytes to_bytes;
        PartWriter: new write;
        Pending: done result;
        Period: duration;
        Portion: size;
        Reader: check checkpoint format label of_files read read_portions state tensor watched;
        Region: whole;
        S3: new;
        Scratch: first;
        Share: blocks partial portions split;
        Snapshot: fill memory offsets;
        State: add_tensor ranks size tensor_paths;
        Store: alias annotate annotate_and_retag archive check_exists checkpoints commit_parts compact
            default_location gc gc_dry_run get get_held location origin_of overview overview_of pin publish pull push
            reader register repair resumable revision rewind run runs save save_files savings standings unalias usage
            verify versions watched with_storage;
        Tensor: dtype new shape size;
        TensorDiff: types;
        TensorFile: check format open read segments state;
        Tracker: attempt close input inputs loaded loaded_checkpoint outputs parents_in saved start wait
            wait_for_mirror will_delete will_rename will_save will_write;
        Value: children for_each_leaf get of_rank plain select tensors;
    }
}

/// Those with a type parameter can be named only by calling them.
pub fn generic_methods(store: &Store, attempt: &Attempt, opened: &Opened) {
    let _ = (attempt.follow_reader(""), attempt.resume(Ok), attempt.restore("", Ok), attempt.start_from("", Ok));
    let _ = (Error::new(ErrorKind::Invalid, "").hint("").context(""), Error::internal(""));
    let _ = (opened.stream_safetensors(None, &mut Vec::new()), Files::from_handles("".as_ref(), []));
    let _ = (store.import("", "", None, None), store.lineage(""), store.open_source(""));
    let _ = (store.remove(&[""]), store.remove_dry_run(&[""]));
    let _ = (Store::open(""), Directory::new(""), Mirror::at(""), Value::dict([]));
}

//! Names that an earlier release exported, and that have since been given plainer ones.

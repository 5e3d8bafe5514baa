//! Switches that each turn off one safety rule, so that `tests/endurance/mutants.py` can show that a test would notice.

/// Whether this rule is switched off. That needs the feature `fail-points`, which releases do not have.
#[inline]
pub(crate) fn is_off(rule: &str) -> bool {
    cfg!(feature = "fail-points") && std::env::var_os("TENSORKEEP_RULE_OFF").is_some_and(|off| off == rule)
}

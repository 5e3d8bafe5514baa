import agreement_scenarios
import gpu_scenarios
import replica_scenarios
import state_scenarios
from rank_support import run_all

SCENARIOS = [*state_scenarios.SCENARIOS, *replica_scenarios.SCENARIOS, *gpu_scenarios.SCENARIOS]
SCENARIOS += agreement_scenarios.SCENARIOS

if __name__ == "__main__":
    run_all([*SCENARIOS, agreement_scenarios.a_rank_is_killed_during_a_save])

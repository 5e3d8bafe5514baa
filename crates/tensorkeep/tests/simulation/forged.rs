//! A seeded share of what the fuzzer does to the readers of the stored form.

use crate::random::Random;
use crate::{each_seed, forgery, share, starts};

#[test]
fn no_forged_object_causes_a_panic_or_a_hang() {
    let stores = [starts::aged(false), starts::aged(true)];
    let count = each_seed(share(200, 10_000), |seed| {
        let mut random = Random(seed);
        let input: Vec<u8> = (0..6 + 4 * random.below(2)).map(|_| random.next() as u8).collect();
        forgery::exercise([&stores[0].memory, &stores[1].memory], &input);
        1
    });
    println!("{count} forged objects");
}

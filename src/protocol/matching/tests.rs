//! Both queues, against plain lists.

use proptest::prelude::*;

use super::pattern::{Label, Pattern};
use super::posted::{CancelKey, Cancellable, Posted};
use super::unexpected::Unexpected;

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn both_queues_agree_with_a_plain_list(
        bias in 1..9u8,
        masks in 1..24u64,
        steps in prop::collection::vec((0..11u8, 0..4u64, 0..96u64, 0..24u64), 0..1500),
    ) {
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let (mut posted_list, mut unexpected_list) = (Vec::<(Pattern, usize)>::new(), Vec::<(Label, usize)>::new());
        for (serial, (action, source, tag, ignore)) in steps.into_iter().enumerate() {
            let context = |serial: usize| serial as u64 % 50;
            if action == 10 {
                let expected = posted_list.iter().position(|(_, serial)| context(*serial) == tag);
                let found = posted.find_to_cancel(CancelKey { context: tag, is_redirected: false }).map(|position| posted.remove(position));
                prop_assert_eq!(found, expected.map(|at| posted_list.remove(at).1));
            } else if (action < bias) == (serial / 300 % 2 == 0) {
                let pattern = Pattern { source, tag, ignore: ignore % masks };
                let expected = unexpected_list.iter().position(|(label, _)| pattern.matches(*label));
                let found = unexpected.find(&pattern).map(|position| unexpected.remove(position));
                prop_assert_eq!(found, expected.map(|at| unexpected_list.remove(at).1));
                if found.is_none() {
                    posted.push(pattern, serial);
                    posted_list.push((pattern, serial));
                }
            } else {
                let label = Label { source: source % 3 + 1, tag };
                let expected = posted_list.iter().position(|(pattern, _)| pattern.matches(label));
                let found = posted.find(label).map(|position| posted.remove(position));
                prop_assert_eq!(found, expected.map(|at| posted_list.remove(at).1));
                if found.is_none() {
                    unexpected.push(label, serial);
                    unexpected_list.push((label, serial));
                }
            }
        }
        let oldest = posted.oldest(7).map(|(_, serial)| serial);
        prop_assert!(oldest.eq(posted_list.iter().take(7).map(|(_, serial)| serial)));
        prop_assert!(unexpected.oldest_first().eq(unexpected_list.iter().map(|(_, serial)| serial)));
    }
}

impl Cancellable for usize {
    fn cancel_key(&self) -> CancelKey {
        CancelKey { context: *self as u64 % 50, is_redirected: false }
    }
}

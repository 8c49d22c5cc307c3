//! Several producers lose no entry or count, and the details of each failure stay with its place in the ring.

use std::sync::Arc;

use crate::completion::{Completion, CompletionQueue, Counter, Failed, Flags, Outcome, Read, Readers};
use crate::error::Failure;

use super::{explore, explore_reaching, spawn};

/// Pushes a success and then a failure, whose contexts are `first` and the next number.
fn produce(queue: &CompletionQueue, first: u64) {
    queue.push(Completion::bare(first, Flags::SEND));
    queue.push_failure(Failed::new(Completion::bare(first + 1, Flags::SEND), Failure::cancelled()));
}

fn next_context(queue: &CompletionQueue) -> Option<u64> {
    let mut context = None;
    match queue.read(1, |_, completion| context = Some(completion.context)) {
        Read::FailureNext => {
            Some(queue.read_failure().expect("a failure has its details").completion.context)
        }
        _ => context,
    }
}

#[test]
fn two_producers_keep_their_own_order() {
    explore_reaching("entries that alternate", || {
        let queue = Arc::new(CompletionQueue::new(Readers::One, Arc::default()));
        queue.allow_many_producers();
        let producers = [10, 20].map(|first| spawn(&queue, move |queue| produce(queue, first)));
        let mut contexts = Vec::from_iter(next_context(&queue));
        producers.into_iter().for_each(|producer| producer.join().unwrap());
        contexts.extend(std::iter::from_fn(|| next_context(&queue)));
        let (low, high): (Vec<u64>, Vec<u64>) = contexts.iter().partition(|&&context| context < 20);
        assert_eq!([low, high], [[10, 11], [20, 21]], "entries were lost or out of order: {contexts:?}");
        contexts == [10, 20, 11, 21]
    });
}

#[test]
fn two_producers_lose_no_count() {
    explore(|| {
        let counter = Arc::new(Counter::new(Arc::default()));
        counter.allow_many_producers();
        let produce = |counter: &Counter| {
            counter.add_one(Outcome::Success);
            counter.update(Outcome::Success, |count| count + 2);
        };
        [(); 2].map(|()| spawn(&counter, produce)).into_iter().for_each(|producer| producer.join().unwrap());
        assert_eq!((counter.successes(), counter.rewinds()), (6, 0));
    });
}

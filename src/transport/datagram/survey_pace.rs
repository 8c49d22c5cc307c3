//! How long a survey of a peer's routes goes on, and when the next is due. UDP's addresses and verbs' rails share this.

/// A route counts as dead once it has let so many rounds go unanswered while the peer was answering by another.
const PATIENT_ROUNDS: u8 = 3;
/// A peer that answers nothing for so many ticks is stopped or gone, and is then asked only at every tenth.
const EAGER_TICKS: u32 = 20;
/// A session that is not on its best routes looks for them after a second, and then at doubling intervals. They stay
/// shorter for a few minutes after a fault, since those routes have worked before.
const FIRST_REST_TICKS: u16 = 10;
const LONGEST_REST_TICKS: u16 = 640;
const LONGEST_REST_AFTER_FAULT_TICKS: u16 = 40;
const RESTS_AFTER_FAULT: u8 = 64;

/// The rounds of one survey.
#[derive(Debug, Default)]
pub(crate) struct Rounds {
    pub ticks: u32,
    /// So many have left since the first answer.
    pub since_answer: u8,
}

impl Rounds {
    /// Counts a tick, and returns whether a round is due.
    pub(crate) fn tick(&mut self, has_answer: bool) -> bool {
        self.ticks += 1;
        self.since_answer += u8::from(has_answer);
        !self.are_in_vain(has_answer) || self.ticks.is_multiple_of(10)
    }

    /// Whether the peer has answered nothing for a long time.
    pub(crate) fn are_in_vain(&self, has_answer: bool) -> bool {
        !has_answer && self.ticks >= EAGER_TICKS
    }

    /// Whether the routes that have not answered count as dead.
    pub(crate) fn are_enough(&self) -> bool {
        self.since_answer > PATIENT_ROUNDS
    }
}

/// The pauses between surveys that nothing calls for but the hope of a better route.
#[derive(Debug, Default)]
pub(crate) struct Rest {
    ticks_left: u16,
    next_ticks: u16,
    /// So many more are short, because of a fault.
    short_rests: u8,
}

impl Rest {
    pub(crate) fn begin(&mut self) {
        let longest = if self.short_rests > 0 { LONGEST_REST_AFTER_FAULT_TICKS } else { LONGEST_REST_TICKS };
        self.ticks_left = self.next_ticks.clamp(FIRST_REST_TICKS, longest);
        self.short_rests = self.short_rests.saturating_sub(1);
        self.next_ticks = 2 * self.ticks_left;
    }

    pub(crate) fn tick(&mut self) {
        self.ticks_left = self.ticks_left.saturating_sub(1);
    }

    pub(crate) fn is_over(&self) -> bool {
        self.ticks_left == 0
    }

    pub(crate) fn note_fault(&mut self) {
        self.short_rests = RESTS_AFTER_FAULT;
    }

    /// Ends this pause, and makes the next the shortest. Call it when the routes have changed.
    pub(crate) fn start_over(&mut self) {
        (self.ticks_left, self.next_ticks) = (0, 0);
    }

    /// Whether none has begun since then.
    pub(crate) fn has_started_over(&self) -> bool {
        self.next_ticks == 0
    }
}

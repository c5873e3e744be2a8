//! What is known of an episode as a whole.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum End {
    /// Recording stopped, or has not finished yet.
    Cut = 0,
    Terminated = 1,
    Truncated = 2,
}

impl End {
    /// With both flags set, the episode terminated.
    #[inline]
    pub fn from_flags(terminated: bool, truncated: bool) -> End {
        match (terminated, truncated) {
            (true, _) => End::Terminated,
            (_, true) => End::Truncated,
            _ => End::Cut,
        }
    }
}

/// Where an episode came from. It is given before the first step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tag {
    /// `None` leaves the id to the target.
    pub id: Option<u64>,
    pub seed: Option<u64>,
    pub task: Option<u64>,
    pub policy: u32,
    /// `None` is the env that the episode was written for.
    pub env: Option<u32>,
    pub unknown_start: bool,
}

/// One line of a source's episode table.
#[derive(Clone, Debug, PartialEq)]
pub struct Episode {
    pub id: u64,
    /// The id of its first stored step. The others follow it.
    pub first_step: u64,
    pub length: u64,
    pub reward: f64,
    pub cost: f64,
    pub unknown_start: bool,
    pub end: End,
    pub has_final_obs: bool,
    pub seed: Option<u64>,
    pub task: Option<u64>,
    pub policy: u32,
    pub env: u32,
}

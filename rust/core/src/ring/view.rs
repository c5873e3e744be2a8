//! The reading side of a ring.
//!
//! Whatever is read here may be torn by a writer, and is trusted only once [`View::intact`] has said so. Until
//! then the code must merely stay within the map and come to an end.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rand::RngExt;

use super::Ring;
use crate::episode::{End, Episode};
use crate::error::fail;
use crate::layout::{Field, Header, Layout, Place};
use crate::source::{Blob, Rng, Row, STEP_ID_BITS, Span, Spot, View};
use crate::{Result, racy};

/// A step's id is its lane above this many bits of its position.
const POSITION_BITS: u32 = STEP_ID_BITS - super::MAX_LANES.ilog2();
/// Further than this, an episode's end is looked up in the records instead of the rows.
const NEAR: u64 = 1024;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct LaneState {
    pub oldest: u64,
    pub head: u64,
    /// The newest episode was cut.
    pub cut: bool,
    /// The position whose row was written to the first slot in the lap of `oldest`.
    lap: u64,
}

/// The rows that each lane had when this was made. A track is a lane.
pub struct RingView<'a> {
    ring: &'a Ring,
    pub lanes: Vec<LaneState>,
    /// The candidates in the lanes before each, then the total.
    starts: Vec<u64>,
}

impl Ring {
    pub fn view(&self) -> RingView<'_> {
        let (mut lanes, mut starts) = (Vec::with_capacity(self.lanes()), Vec::with_capacity(self.lanes() + 1));
        let (capacity, mut total) = (self.lane_capacity(), 0);
        for lane in 0..self.lanes() {
            let control = self.control(lane);
            let Range { start, end } = control.lane.readable();
            // A damaged file can hold any numbers.
            let head = end.min(1 << POSITION_BITS);
            let oldest = start.max(control.floor.load(Relaxed)).clamp(head.saturating_sub(capacity), head);
            lanes.push(LaneState {
                oldest,
                head,
                cut: control.cut_at.load(Relaxed) == head,
                lap: oldest - oldest % capacity,
            });
            starts.push(total);
            total += (head - oldest).saturating_sub(1);
        }
        starts.push(total);
        RingView { ring: self, lanes, starts }
    }

    /// How many steps it holds.
    pub fn steps(&self) -> u64 {
        let view = self.view();
        let in_lane = |(lane, state): (usize, &LaneState)| {
            let episodes = view.ordinals(lane, state.oldest);
            (state.head - state.oldest).saturating_sub((episodes.end - episodes.start).max(1))
        };
        view.lanes.iter().enumerate().map(in_lane).sum()
    }

    /// Every episode that has a step left, lane by lane.
    pub fn episodes(&self) -> Vec<Episode> {
        let (view, mut episodes) = (self.view(), Vec::new());
        for lane in 0..self.lanes() {
            view.spans_from(lane, 0, |mut span, ordinal| {
                // Its beginning may be overwritten while it is summed; then the rest is summed again.
                while span.first < span.last {
                    let episode = view.episode(&span, ordinal);
                    let intact_from = self.control(lane).lane.intact_from();
                    if intact_from <= span.first {
                        return episodes.push(episode);
                    }
                    span.first = intact_from + (intact_from - span.first);
                }
            });
        }
        episodes
    }
}

impl RingView<'_> {
    #[inline]
    fn slot_in_lane(&self, spot: Spot) -> u64 {
        let (offset, capacity) = (spot.at.wrapping_sub(self.lanes[spot.track].lap), self.ring.lane_capacity());
        let slot = offset.min(offset.wrapping_sub(capacity));
        if slot < capacity { slot } else { spot.at % capacity }
    }

    #[inline]
    fn row_in(&self, slot: u64) -> Row {
        Row(self.ring.backing.base()).plus(self.ring.geometry.rows + slot as usize * self.ring.layout.row_size)
    }

    #[inline]
    fn header(&self, track: usize, at: u64) -> Header {
        // SAFETY: the row is in the ring, which this view borrows.
        unsafe { self.row_in(self.slot(Spot { track, at })).header() }
    }

    /// The first row of a lane's episode. A record that was written after this view gives the head or more.
    fn origin(&self, lane: usize, ordinal: u64) -> u64 {
        self.ring.record(lane, ordinal)[0].load(Relaxed)
    }

    /// A lane's episodes, from the one that holds row `at` to the newest.
    fn ordinals(&self, lane: usize, at: u64) -> Range<u64> {
        let head = self.lanes[lane].head;
        let mut end = self.ring.control(lane).episodes.load(Acquire);
        let mut low = end.saturating_sub(self.ring.geometry.records);
        while end > low && self.origin(lane, end - 1) >= head {
            end -= 1;
        }
        // What is sought is mostly near the end, so gallop back from there.
        let (mut high, mut stride) = (end, 1);
        while high - low > 1 {
            let middle = high - stride.min((high - low) / 2);
            // An old record may have been replaced by one from after this view.
            if !(at + 1..head).contains(&self.origin(lane, middle)) {
                low = middle;
            } else {
                (high, stride) = (middle, stride.saturating_mul(4));
            }
        }
        low..end
    }

    /// The episode that starts at `origin`, as far as `last`, whose header is given.
    #[inline]
    fn span_to(&self, track: usize, origin: u64, last: u64, header: Header, followed: bool) -> Span {
        let lane = &self.lanes[track];
        Span {
            track,
            origin,
            first: origin.max(lane.oldest),
            last,
            ended: followed || header.ends_episode() || (lane.cut && last + 1 == lane.head),
            unknown_start: header.unknown_start(),
            open_ended: header.no_obs() && !header.terminated(),
        }
    }

    fn recorded_span(&self, lane: usize, ordinal: u64, end: u64) -> Option<Span> {
        let (LaneState { oldest, head, .. }, followed) = (self.lanes[lane], ordinal + 1 < end);
        let (origin, after) =
            (self.origin(lane, ordinal), if followed { self.origin(lane, ordinal + 1) } else { head });
        let has_step = after <= head && origin.max(oldest).saturating_add(1) < after && (after < head || !followed);
        has_step.then(|| self.span_to(lane, origin, after - 1, self.header(lane, after - 1), followed))
    }

    /// Visits a lane's episodes with their ordinals, from the one that holds row `at`.
    pub fn spans_from(&self, lane: usize, at: u64, mut visit: impl FnMut(Span, u64)) {
        let ordinals = self.ordinals(lane, at.max(self.lanes[lane].oldest));
        for ordinal in ordinals.clone() {
            if let Some(span) = self.recorded_span(lane, ordinal, ordinals.end) {
                visit(span, ordinal);
            }
        }
    }

    fn episode(&self, span: &Span, ordinal: u64) -> Episode {
        let [_, id, seed, task, policy] =
            std::array::from_fn(|word| self.ring.record(span.track, ordinal)[word].load(Relaxed));
        let (last, sum) =
            (self.header(span.track, span.last), |field| self.total(span.track, span.first + 1..span.last + 1, field));
        Episode {
            id,
            first_step: self.step_id(Spot { track: span.track, at: span.first }),
            length: span.last - span.first,
            reward: sum(Some(self.layout().reward)),
            cost: sum(self.layout().cost),
            unknown_start: span.unknown_start || span.first > span.origin,
            end: End::from_flags(last.terminated(), last.truncated()),
            has_final_obs: !last.no_obs(),
            seed: (policy >> 32 != 0).then_some(seed),
            task: task.checked_sub(1),
            policy: policy as u32,
            env: span.track as u32,
        }
    }
}

// SAFETY: every address is made from a slot below the ring's capacity, and `blob` limits a stored length.
unsafe impl View for RingView<'_> {
    #[inline]
    fn layout(&self) -> &Layout {
        &self.ring.layout
    }

    fn as_ring(&self) -> Option<&RingView<'_>> {
        Some(self)
    }

    #[inline]
    fn candidates(&self) -> u64 {
        self.starts[self.lanes.len()]
    }

    #[inline]
    fn candidate(&self, index: u64) -> Spot {
        let track = self.starts[1..self.lanes.len()].partition_point(|&start| start <= index);
        Spot { track, at: self.lanes[track].oldest + (index - self.starts[track]) }
    }

    #[inline]
    fn find_candidates(&self, indices: &[u64], spots: &mut Vec<Spot>) {
        match self.lanes[..] {
            [LaneState { oldest, .. }] => {
                spots.extend(indices.iter().map(|index| Spot { track: 0, at: oldest + index }))
            }
            _ => spots.extend(indices.iter().map(|&index| self.candidate(index))),
        }
    }

    fn random_beginnings(&self, rng: &mut Rng, count: usize, spots: &mut Vec<Spot>) {
        let mut total = 0;
        let in_lane = |(lane, state): (usize, &LaneState)| {
            let ordinals = self.ordinals(lane, state.oldest);
            total += ordinals.end - ordinals.start;
            (total, ordinals.end)
        };
        let ends: Vec<(u64, u64)> = self.lanes.iter().enumerate().map(in_lane).collect();
        for _ in (0..count).take_while(|_| total > 0) {
            let index = rng.random_range(0..total);
            let track = ends.partition_point(|&(end, _)| end <= index);
            let (origin, lane) = (self.origin(track, ends[track].1 - (ends[track].0 - index)), &self.lanes[track]);
            spots.push(Spot { track, at: origin.clamp(lane.oldest, lane.head) });
        }
    }

    #[inline]
    fn span(&self, Spot { track, at }: Spot, reach: u64) -> Option<Span> {
        let lane = &self.lanes[track];
        if at < lane.oldest || at + 1 >= lane.head {
            return None;
        }
        if reach > NEAR {
            let ordinals = self.ordinals(track, at);
            let span = self.recorded_span(track, ordinals.start, ordinals.end).filter(|_| !ordinals.is_empty());
            return span.filter(|span| (span.first..span.last).contains(&at));
        }
        // From the furthest row, hop back over the episodes that began after `at`.
        let (mut last, mut followed) = ((at + reach).min(lane.head - 1), false);
        while last > at {
            let header = self.header(track, last);
            let origin = last.checked_sub(header.timestep())?;
            if origin <= at {
                return Some(self.span_to(track, origin, last, header, followed));
            }
            (last, followed) = (origin - 1, true);
        }
        None
    }

    fn spans(&self, mut visit: impl FnMut(Span)) {
        (0..self.lanes.len()).for_each(|lane| self.spans_from(lane, 0, |span, _| visit(span)));
    }

    fn successor(&self, span: &Span, reach: u64) -> Option<Span> {
        self.span(Spot { track: span.track, at: span.last + 1 }, reach).filter(|next| next.origin > span.last)
    }

    #[inline]
    fn extent(&self, track: usize) -> Range<u64> {
        self.lanes[track].oldest..self.lanes[track].head
    }

    #[inline]
    fn runs(&self, track: usize, rows: Range<u64>, mut visit: impl FnMut(Row, usize)) {
        let (capacity, slot) = (self.ring.lane_capacity(), self.slot_in_lane(Spot { track, at: rows.start }));
        let (count, first) = (rows.end - rows.start, track as u64 * capacity);
        assert!(count <= capacity);
        visit(self.row_in(first + slot), count.min(capacity - slot) as usize);
        if count > capacity - slot {
            visit(self.row_in(first), (count - (capacity - slot)) as usize);
        }
    }

    #[inline]
    fn stretches(&self, count: u64) -> impl Fn(Spot) -> Option<Row> {
        let (lanes, capacity) = (&self.lanes[..], self.ring.lane_capacity());
        let (rows, row_size) = (self.row_in(0), self.ring.layout.row_size);
        move |Spot { track, at }| {
            let LaneState { oldest, head, lap, .. } = lanes[track];
            if !(oldest..head).contains(&at) || count > head - at {
                return None;
            }
            let slot = (at - lap).min((at - lap).wrapping_sub(capacity));
            (slot + count <= capacity).then(|| rows.plus((track as u64 * capacity + slot) as usize * row_size))
        }
    }

    fn blob(&self, row: Row, field: &Field) -> Option<Blob<'_>> {
        let Place::Plane { plane } = field.place else { return None };
        let slot = row.0.addr().checked_sub(self.row_in(0).0.addr())? / self.ring.layout.row_size;
        let start =
            self.ring.backing.words(self.ring.geometry.planes[plane] + slot * field.stride(), field.stride() / 8);
        let start = start.as_ptr().cast::<u8>();
        // SAFETY: a variable value's slot starts with a word for its length, and has room for the longest after it.
        let variable = || unsafe { (start.add(8), (racy::word(start) as usize).min(field.size())) };
        let (start, size) = if field.variable { variable() } else { (start, field.size()) };
        Some(Blob { start, size, base: &[] })
    }

    #[inline]
    fn intact(&self, spot: Spot) -> bool {
        self.ring.control(spot.track).lane.intact_from() <= spot.at
    }

    fn all_intact(&self) -> bool {
        self.lanes.iter().enumerate().all(|(track, lane)| self.intact(Spot { track, at: lane.oldest }))
    }

    #[inline]
    fn step_id(&self, spot: Spot) -> u64 {
        ((spot.track as u64) << POSITION_BITS) | spot.at
    }

    #[inline]
    fn spot(&self, step_id: u64) -> Result<Spot> {
        let spot = Spot { track: (step_id >> POSITION_BITS) as usize, at: step_id & ((1 << POSITION_BITS) - 1) };
        if self.lanes.get(spot.track).is_none_or(|lane| spot.at + 1 >= lane.head) {
            fail!(Invalid, "step_id: expected an id from a batch of this buffer, got {}", step_id as i64);
        }
        Ok(spot)
    }

    fn episode_id(&self, spot: Spot) -> u64 {
        self.ring.record(spot.track, self.ordinals(spot.track, spot.at).start)[1].load(Relaxed)
    }

    fn slots(&self) -> u64 {
        self.ring.lane_capacity() * self.lanes.len() as u64
    }

    #[inline]
    fn slot(&self, spot: Spot) -> u64 {
        spot.track as u64 * self.ring.lane_capacity() + self.slot_in_lane(spot)
    }

    #[inline]
    fn spot_in(&self, slot: u64) -> Spot {
        let capacity = self.ring.lane_capacity();
        let (track, slot) = ((slot / capacity) as usize, slot % capacity);
        let at = self.lanes[track].lap + slot;
        Spot { track, at: if at < self.lanes[track].oldest { at + capacity } else { at } }
    }
}

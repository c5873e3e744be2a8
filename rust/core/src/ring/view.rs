//! The reading side of a ring.
//!
//! Whatever is read here may be torn by a writer, and is trusted only once [`View::intact`] has said so. Until
//! then the code must merely stay within the map and come to an end.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::Ring;
use crate::codec::{self, Reference};
use crate::episode::{End, Episode};
use crate::error::fail;
use crate::layout::{Codec, Field, Header, Layout, Place};
use crate::os::{self, Region};
use crate::row::{Address, Row, Run};
use crate::view::{STEP_ID_BITS, Span, Spot, View};
use crate::{Result, racy};

/// A view reads the states of up to this many lanes at once. Of more, it reads each when it is needed.
pub(super) const FEW_LANES: usize = 64;
/// A step's id is its lane above this many bits of its position.
pub(super) const POSITION_BITS: u32 = STEP_ID_BITS - super::MAX_LANES.ilog2();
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

impl LaneState {
    /// The position of the row that a slot of the lane holds.
    #[inline]
    pub fn position_in(&self, slot: u64, capacity: u64) -> u64 {
        if self.lap + slot < self.oldest { self.lap + slot + capacity } else { self.lap + slot }
    }
}

/// A track is a lane.
pub struct RingView<'a> {
    pub ring: &'a Ring,
    /// The state of each lane, if there are few.
    held: Vec<LaneState>,
}

/// One lane at one moment.
#[derive(Clone, Copy)]
pub struct LaneView<'a> {
    ring: &'a Ring,
    track: usize,
    pub state: LaneState,
}

impl Ring {
    #[inline]
    pub fn view(&self) -> RingView<'_> {
        let held = if self.lanes() > FEW_LANES { 0 } else { self.lanes() };
        RingView { ring: self, held: (0..held).map(|lane| self.lane(lane).state).collect() }
    }

    #[inline(always)]
    pub fn lane(&self, track: usize) -> LaneView<'_> {
        let (control, capacity) = (self.control(track), self.lane_capacity());
        let Range { start, end } = control.lane.readable();
        // A damaged file can hold any numbers.
        let head = end.min(1 << POSITION_BITS);
        let oldest = start.max(control.floor.load(Relaxed)).max(head.saturating_sub(capacity)).min(head);
        let (cut, lap) = (control.cut_at.load(Relaxed) == head, oldest - oldest % capacity.max(1));
        LaneView { ring: self, track, state: LaneState { oldest, head, cut, lap } }
    }

    /// How many steps it holds.
    pub fn steps(&self) -> u64 {
        let in_lane = |lane: LaneView| {
            let episodes = lane.ordinals(lane.state.oldest);
            (lane.state.head - lane.state.oldest).saturating_sub((episodes.end - episodes.start).max(1))
        };
        (0..self.lanes()).map(|lane| in_lane(self.lane(lane))).sum()
    }

    /// Every episode that has a step left, lane by lane.
    pub fn episodes(&self) -> Vec<Episode> {
        let (view, mut episodes) = (self.view(), Vec::new());
        for lane in (0..self.lanes()).map(|lane| view.lane(lane)) {
            lane.spans_from(0, |mut span, ordinal| {
                // Its beginning may be overwritten while it is summed; then the rest is summed again.
                while span.first < span.last {
                    let sum = |field| view.total(span.track, span.first + 1..span.last + 1, field);
                    let (reward, cost) = (sum(Some(self.layout.reward)), sum(self.layout.cost));
                    let episode = Episode { reward, cost, ..view.episode(&span, lane.header(span.last), ordinal) };
                    let intact_from = self.control(lane.track).lane.intact_from();
                    if intact_from <= span.first {
                        return episodes.push(episode);
                    }
                    span.first = intact_from + (intact_from - span.first);
                }
            });
        }
        episodes
    }

    #[inline]
    fn address_of(&self, slot: u64) -> Address {
        Address(self.backing.base()).plus(self.geometry.rows + slot as usize * self.layout.row_size)
    }
}

impl LaneView<'_> {
    #[inline]
    fn slot(&self, at: u64) -> u64 {
        let (offset, capacity) = (at.wrapping_sub(self.state.lap), self.ring.lane_capacity());
        let slot = offset.min(offset.wrapping_sub(capacity));
        if slot < capacity { slot } else { at % capacity }
    }

    #[inline]
    pub(super) fn header(&self, at: u64) -> Header {
        let address = self.ring.address_of(self.track as u64 * self.ring.lane_capacity() + self.slot(at));
        // SAFETY: the slot is in the ring, which this borrows.
        unsafe { Row::at(address) }.header()
    }

    /// The oldest row that is left of an episode.
    pub fn beginning(&self, ordinal: u64) -> Spot {
        Spot { track: self.track, at: self.origin(ordinal).clamp(self.state.oldest, self.state.head) }
    }

    /// The first row of an episode. A record that was written after this view gives the head or more.
    fn origin(&self, ordinal: u64) -> u64 {
        self.ring.record(self.track, ordinal)[0].load(Relaxed)
    }

    /// The episodes, from the one that holds row `at` to the newest.
    pub fn ordinals(&self, at: u64) -> Range<u64> {
        let head = self.state.head;
        let mut end = self.ring.control(self.track).episodes.load(Acquire);
        let mut low = end.saturating_sub(self.ring.geometry.records);
        while end > low && self.origin(end - 1) >= head {
            end -= 1;
        }
        // Episodes are mostly about equally long. An old record may have been replaced by one from after this view.
        let (mut high, pace) = (end, end as f64 / head.max(1) as f64);
        let mut guess = (at as f64 * pace) as u64;
        for _ in 0..6 {
            if high - low <= 1 {
                break;
            }
            let middle = guess.clamp(low + 1, high - 1);
            let origin = self.origin(middle);
            let between = (origin.abs_diff(at).min(head) as f64 * pace) as u64;
            if (at + 1..head).contains(&origin) {
                (high, guess) = (middle, middle.saturating_sub(between + 1));
            } else {
                (low, guess) = (middle, middle + between.max(1));
            }
        }
        // Or else what is sought is mostly near the end, so gallop back from there.
        let mut stride = 1;
        while high - low > 1 {
            let middle = high - stride.min((high - low) / 2);
            if !(at + 1..head).contains(&self.origin(middle)) {
                low = middle;
            } else {
                (high, stride) = (middle, stride.saturating_mul(4));
            }
        }
        low..end
    }

    /// The episode that starts at `origin`, as far as `last`, whose header is given.
    #[inline]
    fn span_to(&self, origin: u64, last: u64, header: Header, followed: bool) -> Span {
        let (lane, track) = (&self.state, self.track);
        Span {
            track,
            origin,
            first: origin.max(lane.oldest),
            last,
            ended: followed || header.ends_episode() || (lane.cut && last + 1 == lane.head),
            unknown_start: header.unknown_start(),
            open_ended: header.no_obs() && !header.terminated(),
            no_final_obs: header.no_obs(),
        }
    }

    /// An episode's origin and its last row, if it has a step.
    #[inline]
    fn recorded_rows(&self, ordinal: u64, end: u64) -> Option<(u64, u64)> {
        let (LaneState { oldest, head, .. }, followed) = (self.state, ordinal + 1 < end);
        let (origin, after) = (self.origin(ordinal), if followed { self.origin(ordinal + 1) } else { head });
        let has_step = after <= head && origin.max(oldest).saturating_add(1) < after && (after < head || !followed);
        has_step.then(|| (origin, after - 1))
    }

    fn recorded_span(&self, ordinal: u64, end: u64) -> Option<Span> {
        let (origin, last) = self.recorded_rows(ordinal, end)?;
        Some(self.span_to(origin, last, self.header(last), ordinal + 1 < end))
    }

    /// Visits the episodes with their ordinals, from the one that holds row `at`.
    pub fn spans_from(&self, at: u64, mut visit: impl FnMut(Span, u64)) {
        let ordinals = self.ordinals(at.max(self.state.oldest));
        for ordinal in ordinals.clone() {
            if let Some(span) = self.recorded_span(ordinal, ordinals.end) {
                visit(span, ordinal);
            }
        }
    }

    /// As [`View::span`].
    #[inline]
    pub fn span(&self, at: u64, reach: u64) -> Option<Span> {
        if at < self.state.oldest || at + 1 >= self.state.head {
            return None;
        }
        if reach > NEAR {
            let ordinals = self.ordinals(at);
            let span = self.recorded_span(ordinals.start, ordinals.end).filter(|_| !ordinals.is_empty());
            return span.filter(|span| (span.first..span.last).contains(&at));
        }
        // From the furthest row, hop back over the episodes that began after `at`.
        let (mut last, mut followed) = ((at + reach).min(self.state.head - 1), false);
        while last > at {
            let header = self.header(last);
            let origin = last.checked_sub(header.timestep())?;
            if origin <= at {
                return Some(self.span_to(origin, last, header, followed));
            }
            (last, followed) = (origin - 1, true);
        }
        None
    }
}

impl<'a> RingView<'a> {
    #[inline(always)]
    pub fn lane(&self, track: usize) -> LaneView<'a> {
        match self.held.get(track) {
            Some(&state) => LaneView { ring: self.ring, track, state },
            None => self.ring.lane(track),
        }
    }

    /// The slots of `count` rows from `row` on, in the plane of `field`.
    fn plane(&self, row: Row, count: usize, field: &Field) -> &'a [AtomicU64] {
        let Place::Plane { plane } = field.place else { return &[] };
        let start = self.ring.geometry.planes[plane] + self.index_of(row) * field.stride();
        self.ring.backing.words(start, count * field.stride() / 8)
    }

    /// A row's place among the slots of all lanes.
    fn index_of(&self, row: Row) -> usize {
        (row.address().0.addr() - self.ring.address_of(0).0.addr()) / self.ring.layout.row_size
    }

    fn read_update(&self, row: Row, plane: usize, value: &mut [u8]) -> bool {
        let (index, capacity) = (self.index_of(row), self.ring.lane_capacity());
        let position = self.lane(index / capacity as usize).state.position_in(index as u64 % capacity, capacity);
        self.ring.updates_of(plane, index).is_some_and(|slot| slot.read(position, value))
    }

    /// A value that does not decode was being overwritten, which the check of its row will show.
    fn decode(&self, row: Row, offset: usize, codec: Codec, value: &mut [u8]) {
        thread_local! {
            static COPIES: RefCell<[Vec<u8>; 2]> = RefCell::default();
        }
        // SAFETY: the layout keeps the reference in the row, and aligned.
        let words = [0, 8].map(|word| unsafe { racy::word(row.address().plus(offset + word).0) });
        let Reference { start, length, base } = bytemuck::cast(words);
        let copy = |room: &mut Vec<u8>, start: u64, length: usize| {
            let length = if start.saturating_add(length as u64) <= self.ring.geometry.size as u64 { length } else { 0 };
            room.resize(room.len().max(length), 0);
            // SAFETY: the bytes are in the map.
            unsafe { racy::read(self.ring.backing.base().wrapping_add(start as usize), &mut room[..length]) };
            length
        };
        COPIES.with_borrow_mut(|[bytes, earlier]| {
            let length = copy(bytes, start, value.len().min(length as usize));
            let size = copy(earlier, start.wrapping_sub(base.into()), if base == 0 { 0 } else { value.len() });
            codec::decode(codec, &bytes[..length], &earlier[..size], value);
        });
    }

    /// The observation in a lane's row `at`, field by field.
    pub(super) fn observation(&self, track: usize, at: u64) -> Result<Vec<Vec<u8>>> {
        let (layout, lane) = (&self.ring.layout, self.lane(track));
        let start = self.ring.address_of(track as u64 * self.ring.lane_capacity() + lane.slot(at));
        // SAFETY: the slot is in the ring, which this borrows.
        let row = unsafe { Row::at(start) };
        let read = |field: &Field| {
            let mut value = vec![0; if field.variable { 0 } else { field.size() }];
            match field.place {
                // SAFETY: the layout keeps the field in the row.
                Place::Row { offset } => unsafe { racy::read(start.plus(offset).0, &mut value) },
                _ if field.variable => self.read_variable(row, field, &mut value)?,
                _ => self.read_blob(row, field, &mut value)?,
            }
            Ok(value)
        };
        layout.fields[..layout.obs_fields].iter().map(read).collect()
    }

    fn episode(&self, span: &Span, last: Header, ordinal: u64) -> Episode {
        let [_, id, seed, task, policy] =
            std::array::from_fn(|word| self.ring.record(span.track, ordinal)[word].load(Relaxed));
        Episode {
            id,
            first_step: self.step_id(Spot { track: span.track, at: span.first }),
            length: span.last - span.first,
            reward: 0.0,
            cost: 0.0,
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

// SAFETY: every row is made from a lane below the ring's count and a slot below its capacity.
unsafe impl View for RingView<'_> {
    #[inline]
    fn layout(&self) -> &Layout {
        &self.ring.layout
    }

    #[inline]
    fn span(&self, spot: Spot, reach: u64) -> Option<Span> {
        self.lane(spot.track).span(spot.at, reach)
    }

    #[inline]
    fn outline(&self, Spot { track, at }: Spot) -> Option<Span> {
        let lane = self.lane(track);
        let ordinals = Some(lane.ordinals(at)).filter(|ordinals| !ordinals.is_empty())?;
        let (origin, last) = lane.recorded_rows(ordinals.start, ordinals.end)?;
        let (first, [ended, unknown_start, open_ended, no_final_obs]) = (origin.max(lane.state.oldest), [false; 4]);
        let span = Span { track, origin, first, last, ended, unknown_start, open_ended, no_final_obs };
        (first..last).contains(&at).then_some(span)
    }

    fn spans(&self, mut visit: impl FnMut(Span)) {
        (0..self.ring.lanes()).for_each(|lane| self.lane(lane).spans_from(0, |span, _| visit(span)));
    }

    fn successor(&self, span: &Span, reach: u64) -> Option<Span> {
        self.lane(span.track).span(span.last + 1, reach).filter(|next| next.origin > span.last)
    }

    #[inline]
    fn extent(&self, track: usize) -> Range<u64> {
        let LaneState { oldest, head, .. } = self.lane(track).state;
        oldest..head
    }

    #[inline]
    fn runs<'view>(&'view self, track: usize, rows: Range<u64>, mut visit: impl FnMut(Run<'view>)) {
        let (capacity, slot) = (self.ring.lane_capacity(), self.lane(track).slot(rows.start));
        let (count, first) = (rows.end - rows.start, track as u64 * capacity);
        assert!(count <= capacity);
        // SAFETY: neither run leaves the lane.
        let run = |slot, count| unsafe { Run::at(self.ring.address_of(slot), count as usize, self.layout().row_size) };
        visit(run(first + slot, count.min(capacity - slot)));
        if count > capacity - slot {
            visit(run(first, count - (capacity - slot)));
        }
    }

    #[inline]
    fn stretches<'view>(&'view self, count: u64) -> impl Fn(Spot) -> Option<Row<'view>> {
        let (ring, held, capacity) = (self.ring, &self.held[..], self.ring.lane_capacity());
        let (rows, row_size) = (ring.address_of(0), ring.layout.row_size);
        move |Spot { track, at }| {
            let LaneState { oldest, head, lap, .. } =
                held.get(track).copied().unwrap_or_else(|| ring.lane(track).state);
            if !(oldest..head).contains(&at) || count > head - at {
                return None;
            }
            let slot = (at - lap).min((at - lap).wrapping_sub(capacity));
            let address = rows.plus((track as u64 * capacity + slot) as usize * row_size);
            // SAFETY: the rows do not leave the lane.
            (slot + count <= capacity).then(|| unsafe { Row::at(address) })
        }
    }

    #[inline]
    fn read_blob(&self, row: Row, field: &Field, value: &mut [u8]) -> Result<()> {
        match field.place {
            Place::Heap { offset, codec } => self.decode(row, offset, codec, value),
            Place::Plane { plane } if field.mutable && self.read_update(row, plane, value) => {}
            _ => racy::load(self.plane(row, 1, field), value),
        }
        Ok(())
    }

    fn read_variable(&self, row: Row, field: &Field, heap: &mut Vec<u8>) -> Result<()> {
        let (words, start) = (self.plane(row, 1, field), heap.len());
        let size = (words[0].load(Relaxed) as usize).min(field.size());
        racy::load(&words[1..], &mut os::extend_with_zeros(heap, size)?[start..]);
        Ok(())
    }

    fn regions<'view>(&'view self, row: Row, count: usize, field: &Field, mut visit: impl FnMut(Region<'view>)) {
        if !field.variable {
            visit(Region::of(self.plane(row, count, field)));
        }
    }

    /// A clear counts too: it may have taken away an episode that a window was to run on into.
    #[inline]
    fn intact(&self, spot: Spot) -> bool {
        let control = self.ring.control(spot.track);
        control.lane.intact_from().max(control.floor.load(Relaxed)) <= spot.at
    }

    fn all_intact(&self) -> bool {
        let is_intact = |(track, lane): (usize, &LaneState)| self.intact(Spot { track, at: lane.oldest });
        !self.held.is_empty() && self.held.iter().enumerate().all(is_intact)
    }

    #[inline]
    fn step_id(&self, spot: Spot) -> u64 {
        ((spot.track as u64) << POSITION_BITS) | spot.at
    }

    #[inline]
    fn spot(&self, step_id: u64) -> Result<Spot> {
        let spot = Spot { track: (step_id >> POSITION_BITS) as usize, at: step_id & ((1 << POSITION_BITS) - 1) };
        if spot.track >= self.ring.lanes() || spot.at + 1 >= self.lane(spot.track).state.head {
            fail!(Invalid, "step_id: expected an id from a batch of this buffer, got {}", step_id as i64);
        }
        Ok(spot)
    }

    fn episode_id(&self, spot: Spot) -> u64 {
        self.ring.record(spot.track, self.lane(spot.track).ordinals(spot.at).start)[1].load(Relaxed)
    }

    fn describe(&self, span: &Span) -> Episode {
        let lane = self.lane(span.track);
        self.episode(span, lane.header(span.last), lane.ordinals(span.last).start)
    }

    fn slots(&self) -> u64 {
        self.ring.lane_capacity() * self.ring.lanes() as u64
    }

    #[inline]
    fn slot(&self, Spot { track, at }: Spot) -> u64 {
        let capacity = self.ring.lane_capacity();
        let held = self.held.get(track).map(|&state| LaneView { ring: self.ring, track, state });
        track as u64 * capacity + held.map_or_else(|| at % capacity, |lane| lane.slot(at))
    }
}

//! A dataset or a ring, whichever it is.

use std::sync::Arc;

use crate::dataset::Dataset;
use crate::episode::Episode;
use crate::layout::Layout;
use crate::ring::{Ring, RingView};
use crate::view::View;

#[derive(Clone)]
pub enum Source {
    Dataset(Arc<Dataset>),
    Ring(Arc<Ring>),
}

/// A view of either, for code behind a `dyn`.
pub enum AnyView<'a> {
    Dataset(&'a Dataset),
    Ring(RingView<'a>),
}

/// Runs `$body` with `$view` bound to what an `&AnyView` holds. The body is compiled once for each kind.
macro_rules! with_view {
    ($any:expr, |$view:ident| $body:expr) => {
        match $any {
            &$crate::source::AnyView::Dataset($view) => $body,
            $crate::source::AnyView::Ring($view) => $body,
        }
    };
}
pub(crate) use with_view;

impl Source {
    #[inline]
    pub fn view(&self) -> AnyView<'_> {
        match self {
            Source::Dataset(dataset) => AnyView::Dataset(dataset),
            Source::Ring(ring) => AnyView::Ring(ring.view()),
        }
    }

    pub fn layout(&self) -> &Layout {
        match self {
            Source::Dataset(dataset) => dataset.layout(),
            Source::Ring(ring) => ring.layout(),
        }
    }

    /// Whether reading it can mean waiting for a disk.
    pub fn on_disk(&self) -> bool {
        !matches!(self, Source::Ring(ring) if !ring.in_file())
    }

    /// Visits the episode table in the order of tracks.
    pub fn episodes(&self, visit: impl FnMut(Episode)) {
        match self {
            Source::Dataset(dataset) => dataset.episodes().for_each(visit),
            Source::Ring(ring) => ring.episodes().into_iter().for_each(visit),
        }
    }
}

//! Memory for the bytes that go to and from a disk.

use memmap2::MmapMut;

use crate::util::error::Result;
use crate::util::headroom;

const HUGE_PAGE: usize = 2 << 20;

/// Below this, clearing a huge page would take longer than the read.
const MIN_HUGE: usize = 128 << 10;

/// A reusable buffer. A large one uses huge pages, since scattered small pages split a disk read into many requests.
#[derive(Default)]
pub struct Scratch {
    small: Vec<u8>,
    huge: Option<MmapMut>,
    /// The file that was last read into it, with its key. The kernel reads ahead only while a file stays open.
    pub(super) file: Option<(String, std::fs::File)>,
}

impl Scratch {
    /// Grows to `length` if there is memory for that, so that [`first`](Self::first) cannot run out of it.
    pub(crate) fn reserve(&mut self, length: usize) -> Result<()> {
        if self.outgrown_by(length) {
            headroom::check(length + 2 * HUGE_PAGE)?;
            self.map(length);
        }
        if self.huge.is_none() {
            crate::codec::grow(&mut self.small, length)?;
        }
        Ok(())
    }

    /// The first `length` bytes. Their content is kept unless the buffer has to grow.
    pub fn first(&mut self, length: usize) -> &mut [u8] {
        if self.outgrown_by(length) {
            self.map(length);
        }
        let Some(huge) = &mut self.huge else {
            self.small.resize(length.max(self.small.len()), 0);
            return &mut self.small[..length];
        };
        let start = huge.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        &mut huge[start..][..length]
    }

    fn outgrown_by(&self, length: usize) -> bool {
        self.huge.as_ref().map_or(MIN_HUGE, |huge| huge.len() - HUGE_PAGE) < length && self.small.len() < length
    }

    fn map(&mut self, length: usize) {
        self.huge = MmapMut::map_anon(length.next_multiple_of(HUGE_PAGE) + HUGE_PAGE).ok();
        #[cfg(target_os = "linux")]
        if let Some(huge) = &self.huge {
            let _ = huge.advise(memmap2::Advice::HugePage);
        }
    }
}

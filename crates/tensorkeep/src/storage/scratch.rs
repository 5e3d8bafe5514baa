//! Memory for the bytes that go to and from a disk.

use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

/// Below this, clearing a huge page would take longer than the read.
const LEAST_HUGE: usize = 128 << 10;

/// A buffer that is used again and again. A large one lies in huge pages, since a disk fills scattered ones in many small requests.
#[derive(Default)]
pub struct Scratch {
    small: Vec<u8>,
    huge: Option<MmapMut>,
}

impl Scratch {
    /// Its first `length` bytes. They stay as they were unless it has to grow.
    pub fn first(&mut self, length: usize) -> &mut [u8] {
        let is_too_small = self.huge.as_ref().map_or(LEAST_HUGE, |huge| huge.len() - HUGE_PAGE) < length;
        if is_too_small && self.small.len() < length {
            self.huge = MmapMut::map_anon(length.next_multiple_of(HUGE_PAGE) + HUGE_PAGE).ok();
            #[cfg(target_os = "linux")]
            self.huge.iter().for_each(|huge| _ = huge.advise(memmap2::Advice::HugePage));
        }
        let Some(huge) = &mut self.huge else { return crate::codec::grow(&mut self.small, length) };
        let start = huge.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        &mut huge[start..][..length]
    }
}

//! Who has which page of the cache.

/// The pool's free pages. A request reserves its greatest need when it joins and takes pages as it
/// grows, so no running request is ever left without one.
pub struct PageAllocator {
    free: Vec<u32>,
    unreserved: usize,
}

/// One request's pages, in the order of its tokens.
pub struct Lease {
    pages: Vec<u32>,
    reserved: usize,
}

impl PageAllocator {
    pub fn new(pages: usize) -> Self {
        Self { free: (0..pages as u32).collect(), unreserved: pages }
    }

    /// Promises `pages` pages, unless too many are promised already.
    pub fn reserve(&mut self, pages: usize) -> Option<Lease> {
        self.unreserved = self.unreserved.checked_sub(pages)?;
        Some(Lease { pages: Vec::with_capacity(pages), reserved: pages })
    }

    /// Brings a lease up to at least `pages` pages. They still hold their last owner's keys, which does no
    /// harm: attention ignores whatever lies past a sequence's length.
    pub fn grow(&mut self, lease: &mut Lease, pages: usize) {
        assert!(pages <= lease.reserved, "a request has outgrown its reservation");
        let kept = self.free.len() - pages.saturating_sub(lease.pages.len());
        lease.pages.extend(self.free.drain(kept..));
    }

    pub fn release(&mut self, lease: Lease) {
        self.unreserved += lease.reserved;
        self.free.extend(lease.pages);
    }
}

impl Lease {
    pub fn pages(&self) -> &[u32] {
        &self.pages
    }
}

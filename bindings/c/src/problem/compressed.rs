//! From the fields of a compressed pool to [`Compressed`].

use fmha::{Cache, Compressed};

use crate::choices::list_lens;
use crate::status::{Failure, Result};
use crate::{FMHA_CACHE_DENSE, FMHA_CACHE_PAGED, FMHA_CACHE_SLOTS, fmha_problem};

impl fmha_problem {
    pub(super) fn compressed(&self) -> Result<Option<Compressed>> {
        let indices = self.compressed_indices.get("compressed_indices")?;
        let strides = self.compressed_strides.get("compressed_strides")?;
        let lens = list_lens("compressed_index_lens", self.compressed_index_lens)?;
        let cache = self.compressed_cache()?;
        if self.compress_ratio == 0 {
            let is_described = cache != Cache::dense(0)
                || indices.is_some()
                || strides.is_some()
                || lens.is_some();
            if is_described {
                return Err(Failure::invalid("compress_ratio", 0, "at least 1 with a pool"));
            }
            return Ok(None);
        }
        let pool = Compressed::new(cache, self.compress_ratio);
        let pool = indices.map_or(pool, |count| pool.with_indices(count));
        let pool = lens.map_or(pool, |shape| pool.with_index_lens(shape));
        Ok(Some(strides.map_or(pool, |strides| pool.with_strides(strides))))
    }

    fn compressed_cache(&self) -> Result<Cache> {
        let &Self {
            compressed_max_len: max_len,
            compressed_pages: pages,
            compressed_page_size: page_size,
            compressed_table_width: table_width,
            ..
        } = self;
        let (cache, kind) = match self.compressed_cache {
            FMHA_CACHE_DENSE => (Cache::dense(max_len), "dense"),
            FMHA_CACHE_PAGED => (Cache::paged(pages, page_size, table_width), "paged"),
            FMHA_CACHE_SLOTS => (Cache::slots(pages, page_size), "slot"),
            other => {
                let allowed = "FMHA_CACHE_DENSE, FMHA_CACHE_PAGED or FMHA_CACHE_SLOTS";
                return Err(Failure::invalid("compressed_cache", other, allowed));
            }
        };
        let is_dense = self.compressed_cache == FMHA_CACHE_DENSE;
        for (name, count, is_used) in [
            ("compressed_max_len", max_len, is_dense),
            ("compressed_pages", pages, !is_dense),
            ("compressed_page_size", page_size, !is_dense),
            ("compressed_table_width", table_width, self.compressed_cache == FMHA_CACHE_PAGED),
        ] {
            if count != 0 && !is_used {
                return Err(Failure::invalid(name, count, format_args!("0 with a {kind} pool")));
            }
        }
        Ok(cache)
    }
}

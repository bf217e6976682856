//! RocksDB's options.

use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, ColumnFamilyDescriptor, DBCompressionType, Options,
};

use popq_engine::rows::{Family, StoreError};

use crate::changes::Table;

const MIB: usize = 1 << 20;
/// No flush begins that would give a table this many files on its first level.
pub const MOST_UNCOMPACTED_FILES: u64 = 40;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Without syncs, a power cut can lose confirmed commits.
    pub sync: bool,
    /// Whether writes wait while the tables cannot be flushed. Otherwise they fail.
    pub is_patient: bool,
    pub block_cache_bytes: usize,
    pub memtables_bytes: usize,
    pub compaction_threads: usize,
    /// Without a value, the reserve depends on the size of the disk.
    pub disk_reserve_bytes: Option<u64>,
}

impl Tuning {
    /// This is enough for a store that is only made or copied.
    pub const SMALL: Self = Self {
        sync: true,
        is_patient: false,
        block_cache_bytes: MIB,
        memtables_bytes: 16 * MIB,
        compaction_threads: 1,
        disk_reserve_bytes: None,
    };

    /// What is not yet flushed takes room in the log, and its rows as much again when they are.
    pub fn for_disk(self, total_bytes: u64) -> Self {
        let most = usize::try_from(total_bytes / 8).unwrap_or(usize::MAX).max(MIB);
        Self { memtables_bytes: self.memtables_bytes.min(most), ..self }
    }

    /// The tables are flushed when they have this much in memory. The flush before may still hold as much.
    pub fn flush_at_row_bytes(&self) -> u64 {
        self.memtables_bytes as u64 / 4
    }

    /// They are also flushed when the log has grown by this much, which bounds what a start must replay.
    pub fn flush_at_log_bytes(&self) -> u64 {
        (self.memtables_bytes as u64).min(1 << 30)
    }

    pub fn options(&self) -> Result<Options, StoreError> {
        // Only the store knows when the log is durable as far as the tables have got, so only it may flush.
        let options = Options::default().get_options_from_string("avoid_flush_during_shutdown=true");
        let mut options = options.map_err(|error| StoreError::Failed(error.into_string()))?;
        options.set_atomic_flush(true);
        // A quarter of the jobs, and at least one, are flushes. Compactions keep the usual priority: commits wait for
        // them in the end, and at a lower one a busy machine gives them no time.
        options
            .set_max_background_jobs((self.compaction_threads + (self.compaction_threads / 3).max(1)) as i32);
        options.set_max_open_files(512);
        options.set_keep_log_file_num(4);
        options.set_max_log_file_size(self.memtables_bytes / 64);
        options.set_stats_dump_period_sec(0);
        // One thread writes.
        options.set_allow_concurrent_memtable_write(false);
        // Tables are written back in steps, so that one large sync does not hold up the log's.
        options.set_bytes_per_sync(MIB as u64);
        Ok(options)
    }

    pub fn families(&self) -> Vec<ColumnFamilyDescriptor> {
        let cache = Cache::new_lru_cache(self.block_cache_bytes);
        Table::all()
            .map(|of| ColumnFamilyDescriptor::new(of.name(), self.family_options(of, &cache)))
            .collect()
    }

    fn family_options(&self, of: Table, cache: &Cache) -> Options {
        use Family::{Bodies, Index, Keys, Messages, Meta};
        let mut table = BlockBasedOptions::default();
        table.set_block_cache(cache);
        table.set_cache_index_and_filter_blocks(true);
        table.set_pin_l0_filter_and_index_blocks_in_cache(true);
        // In small parts, or one look-up in a large family would load megabytes and evict the rest.
        table.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
        table.set_partition_filters(true);
        let mut options = Options::default();
        options.set_compression_type(DBCompressionType::None);
        // The store flushes long before this is reached.
        let write_buffer_bytes = self.memtables_bytes + 64 * MIB;
        options.set_write_buffer_size(write_buffer_bytes);
        options.set_arena_block_size(MIB / 4);
        // The store waits for each flush before the next. These are for trying a failed one again.
        options.set_max_write_buffer_number(16);
        // Flushes are frequent, and their files small.
        options.set_level_zero_slowdown_writes_trigger(MOST_UNCOMPACTED_FILES as i32);
        options.set_level_zero_stop_writes_trigger(2 * MOST_UNCOMPACTED_FILES as i32);
        // A compaction takes up to 25 times this, and needs as much free space.
        options.set_target_file_size_base(self.memtables_bytes as u64 / 12);
        // Nearly every read of it is for a row that is not there.
        if of == Table::Rows(Keys) {
            table.set_bloom_filter(10.0, false);
            options.set_memtable_prefix_bloom_ratio(
                self.flush_at_row_bytes() as f64 / 50.0 / write_buffer_bytes as f64,
            );
            options.set_memtable_whole_key_filtering(true);
        }
        if !matches!(of, Table::Rows(Meta | Messages | Bodies | Keys | Index)) {
            options.add_compact_on_deletion_collector_factory(16_384, 8192, 0.5);
        }
        options.set_block_based_table_factory(&table);
        options
    }
}

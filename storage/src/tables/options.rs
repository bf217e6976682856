//! RocksDB's options.

use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, ColumnFamilyDescriptor, DBCompressionType, Env, Options,
    WriteBufferManager,
};

use popq_engine::rows::Family;

const MIB: usize = 1 << 20;
/// Bodies of at least this size go to blob files, which compaction does not rewrite.
const BLOB_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Without syncs, a power cut can lose confirmed commits.
    pub sync: bool,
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
        block_cache_bytes: MIB,
        memtables_bytes: 16 * MIB,
        compaction_threads: 1,
        disk_reserve_bytes: None,
    };

    /// What is in memtables takes room in the log, and as much again when it is flushed.
    pub fn for_disk(self, total_bytes: u64) -> Self {
        let most = usize::try_from(total_bytes / 8).unwrap_or(usize::MAX).max(MIB);
        Self { memtables_bytes: self.memtables_bytes.min(most), ..self }
    }

    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.create_missing_column_families(true);
        // Also bounds what a start after a crash must replay.
        options.set_max_total_wal_size(self.memtables_bytes as u64 * 4 / 3);
        options.set_write_buffer_manager(&WriteBufferManager::new_write_buffer_manager(
            self.memtables_bytes,
            false,
        ));
        // So that a log that is missing or short is noticed even if later ones are whole.
        options.set_track_and_verify_wals_in_manifest(true);
        // A quarter of the jobs, and at least one, are flushes.
        options
            .set_max_background_jobs((self.compaction_threads + (self.compaction_threads / 3).max(1)) as i32);
        // Compactions yield to commits and pops.
        if let Ok(mut threads) = Env::new() {
            threads.lower_thread_pool_cpu_priority();
        }
        options.set_max_open_files(512);
        options.set_keep_log_file_num(4);
        options.set_max_log_file_size(self.memtables_bytes / 64);
        options.set_stats_dump_period_sec(0);
        // One thread writes.
        options.set_allow_concurrent_memtable_write(false);
        // Tables are written back in steps, so that one large sync does not hold up the log's.
        options.set_bytes_per_sync(MIB as u64);
        options
    }

    pub fn families(&self) -> [ColumnFamilyDescriptor; Family::ALL.len()] {
        self.descriptors(true)
    }

    /// They are never compacted.
    pub fn families_at_rest(&self) -> [ColumnFamilyDescriptor; Family::ALL.len()] {
        self.descriptors(false)
    }

    fn descriptors(&self, compacts: bool) -> [ColumnFamilyDescriptor; Family::ALL.len()] {
        let cache = Cache::new_lru_cache(self.block_cache_bytes);
        Family::ALL.map(|family| {
            let mut options = self.family_options(family, &cache);
            options.set_disable_auto_compactions(!compacts);
            ColumnFamilyDescriptor::new(family.name(), options)
        })
    }

    fn family_options(&self, family: Family, cache: &Cache) -> Options {
        let mut table = BlockBasedOptions::default();
        table.set_block_cache(cache);
        table.set_cache_index_and_filter_blocks(true);
        table.set_pin_l0_filter_and_index_blocks_in_cache(true);
        // In small parts, or one look-up in a large family would load megabytes and evict the rest.
        table.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
        table.set_partition_filters(true);
        let mut options = Options::default();
        options.set_compression_type(DBCompressionType::None);
        options.set_write_buffer_size(self.memtables_bytes / if family == Family::Messages { 6 } else { 12 });
        options.set_max_write_buffer_number(4);
        // A compaction takes up to 25 times this, and needs as much free space.
        options.set_target_file_size_base(self.memtables_bytes as u64 / 12);
        if matches!(family, Family::Messages | Family::Deferred) {
            options.set_enable_blob_files(true);
            options.set_min_blob_size(BLOB_BYTES);
        }
        // Nearly every read of it is for a row that is not there.
        if family == Family::Keys {
            table.set_bloom_filter(10.0, false);
            options.set_memtable_prefix_bloom_ratio(0.05);
            options.set_memtable_whole_key_filtering(true);
        }
        if !matches!(family, Family::Meta | Family::Messages | Family::Keys | Family::Index) {
            options.add_compact_on_deletion_collector_factory(16_384, 8192, 0.5);
        }
        options.set_block_based_table_factory(&table);
        options
    }
}

//! What the store says of itself.

use std::time::Duration;

use popq_engine::rows::StoreError;

use super::store::DiskStore;
use crate::tables::failure;

#[derive(Debug, Default)]
pub struct Readings {
    /// About the size of all rows, deleted ones too.
    pub table_bytes: u64,
    pub log_bytes: u64,
    /// How much of the log is bodies that are kept, at most.
    pub live_log_bytes: u64,
    pub pending_compaction_bytes: u64,
    /// Whether RocksDB slows or stops writes, to let flushes and compactions catch up.
    pub is_stalled: bool,
    /// These two count from when it was opened.
    pub stalled_seconds: f64,
    pub background_errors: u64,
}

impl DiskStore {
    pub fn readings(&self) -> Result<Readings, StoreError> {
        self.with(|store| {
            let tables = &store.tables;
            let is_set = |name| tables.number(name) > 0;
            let stall = *store.stall.lock();
            let report = tables.db.property_value("rocksdb.dbstats").map_err(failure)?;
            let (log_bytes, live_log_bytes) = {
                let usage = store.usage.lock();
                (usage.bytes(), usage.live_bytes())
            };
            Ok(Readings {
                table_bytes: tables.total("rocksdb.cur-size-all-mem-tables")
                    + tables.total("rocksdb.live-sst-files-size"),
                log_bytes,
                live_log_bytes,
                pending_compaction_bytes: tables.total("rocksdb.estimate-pending-compaction-bytes"),
                is_stalled: stall.since.is_some_and(|since| since.elapsed() > Duration::from_millis(10))
                    || is_set("rocksdb.is-write-stopped")
                    || is_set("rocksdb.actual-delayed-write-rate"),
                stalled_seconds: report.as_deref().and_then(stalled_seconds).unwrap_or(0.0)
                    + stall.total.as_secs_f64(),
                background_errors: tables.background_errors(),
            })
        })
    }

    /// How many flushes and compactions have failed since it was opened.
    pub fn background_errors(&self) -> u64 {
        self.with(|store| Ok(store.tables.background_errors())).unwrap_or(0)
    }
}

/// Short of statistics that slow every read, only this report has it.
fn stalled_seconds(report: &str) -> Option<f64> {
    let time = report.split_once("Cumulative stall: ")?.1.split(' ').next()?;
    time.split(':').try_fold(0.0, |sum, part| Some(sum * 60.0 + part.parse::<f64>().ok()?))
}

#[test]
fn the_stall_time_is_read_from_rocksdbs_report() {
    assert_eq!(stalled_seconds("Cumulative stall: 01:02:3.500 H:M:S, 0.0 percent"), Some(3723.5));
    let dir = tempfile::tempdir().unwrap();
    crate::tables::Tables::create(dir.path()).unwrap();
    let tables = crate::tables::Tables::open(dir.path(), &crate::Tuning::SMALL).unwrap();
    assert_eq!(stalled_seconds(&tables.db.property_value("rocksdb.dbstats").unwrap().unwrap()), Some(0.0));
}

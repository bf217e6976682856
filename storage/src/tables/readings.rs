//! What RocksDB says of itself.

use popq_engine::rows::StoreError;

use super::{db::total, rocks::Rocks};

#[derive(Debug, Default)]
pub struct Readings {
    pub bytes: u64,
    pub pending_compaction_bytes: u64,
    /// Whether it slows or stops writes, to let flushes and compactions catch up.
    pub is_stalled: bool,
    /// These two count from when it was opened.
    pub stalled_seconds: f64,
    pub background_errors: u64,
}

impl Rocks {
    pub fn readings(&self) -> Result<Readings, StoreError> {
        let (bytes, background_errors) = (self.bytes(), self.background_errors());
        self.with(|db| {
            let is_set = |name| db.property_int_value(name).map(|value| value.unwrap_or(0) > 0);
            Ok(Readings {
                bytes,
                pending_compaction_bytes: total(db, "rocksdb.estimate-pending-compaction-bytes"),
                is_stalled: is_set("rocksdb.is-write-stopped")?
                    || is_set("rocksdb.actual-delayed-write-rate")?,
                stalled_seconds: db
                    .property_value("rocksdb.dbstats")?
                    .as_deref()
                    .and_then(stalled_seconds)
                    .unwrap_or(0.0),
                background_errors,
            })
        })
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
    Rocks::create(dir.path()).unwrap();
    let store = Rocks::open(dir.path(), crate::Tuning::SMALL).unwrap();
    assert_eq!(
        stalled_seconds(&store.with(|db| db.property_value("rocksdb.dbstats")).unwrap().unwrap()),
        Some(0.0)
    );
}

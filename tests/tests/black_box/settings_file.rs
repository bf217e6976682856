//! `popq export` and `popq apply`.

use super::*;

fn export(broker: &Broker) -> String {
    let ran = popq(broker, "export");
    assert_eq!((ran.code, &*ran.err), (0, ""));
    ran.out
}

fn apply(broker: &Broker, file: impl AsRef<[u8]>) -> Ran {
    std::fs::write(broker.dir().join("queues.toml"), file).unwrap();
    popq(broker, "apply queues.toml --json")
}

#[test]
fn an_export_makes_a_second_broker_the_same_and_then_changes_nothing() -> Result<()> {
    let (first, second) = (Broker::start(POPQ)?, Broker::start(POPQ)?);
    for line in [
        "topic create letters",
        "topic create mail.out --queues 4 --index order --compression zstd --retention 7d --max-bytes 1GB",
        "group create mail.out default --per-key 3 --fair on --rate 250/s --key-rate 5/m --key-burst 9",
        "group create mail.out eu --tags eu,uk --filter order>1 --backoff 1s..90s --dead-letter-topic letters",
        "schedule set mail.out nightly --cron @yearly --zone Europe/Berlin \"é\" --key k --prop a.b=1 --ttl 1h",
    ] {
        popq(&first, &format!("{line} --json")).json();
    }
    popq_fed(&first, "schedule set letters binary --every 90m --overlap allow --file - --json", b"\xff\0")
        .json();
    let file = export(&first);

    let foreseen = popq_fed(&second, "apply - --dry-run --json", file.as_bytes()).json();
    assert_eq!(popq(&second, "topic list --json").json(), [] as [Value; 0]);
    let made = [
        ("topic", "letters"),
        ("topic", "mail.out"),
        ("group", "mail.out/default"),
        ("group", "mail.out/eu"),
        ("schedule", "letters/binary"),
        ("schedule", "mail.out/nightly"),
    ];
    assert_eq!(foreseen, made.map(|(kind, name)| json!({"kind": kind, "name": name, "change": "created"})));
    assert_eq!(apply(&second, &file).json(), foreseen);

    assert_eq!(export(&second), file);
    for line in ["topic list --json", "group list mail.out --json"] {
        assert_eq!(popq(&second, line).json(), popq(&first, line).json());
    }
    for broker in [&first, &second] {
        assert_eq!(apply(broker, &file).json(), [] as [Value; 0]);
    }
    assert!(!popq(&first, "export letters").out.contains("mail.out"));
    popq(&first, "export leters").fails(1, r#"there is no topic "leters""#);
    Ok(())
}

#[test]
fn a_changed_setting_is_named_and_what_the_file_leaves_out_stays() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    popq(&broker, "group create t default --max-attempts 3 --max-in-flight 7 --json").json();
    popq(&broker, "group create t audit --json").json();
    popq(&broker, "schedule set t s --every 1h x --json").json();
    popq(&broker, "group create t default --max-attempts 5").fails(1, "it differs in max_attempts");
    let before = export(&broker);

    assert_eq!(
        apply(&broker, "[topics.t.groups.default]\nmax_attempts = 5").json(),
        [json!({"kind": "group", "name": "t/default", "change": "max_attempts: 3 -> 5"})]
    );
    assert_eq!(export(&broker), before.replace("max_attempts = 3\n", "max_attempts = 5\n"));
    Ok(())
}

#[test]
fn a_file_with_a_mistake_changes_nothing_and_the_mistake_is_named() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    popq(&broker, "topic create t --json").json();
    let before = export(&broker);
    for (mistake, cause) in [
        ("[topics.t", "line 3"),
        ("[topic.t]", "unknown field `topic`"),
        ("[topics.mail.out]", "a name that holds a dot needs quotes"),
        ("[topics.t]\nqueues = 2", "fixed when a topic is made"),
        ("[topics.t.groups.g]\ninvisble = '1m'", "there is no setting `invisble`"),
        ("[topics.t.groups.g]\ninvisible = 30", r#"group "g" of topic "t""#),
        ("[topics.t.groups.g]\nfilter = 'order>'", "position 7"),
        ("[topics.t.schedules.s]\nevery = '1h'", "it has no `body`"),
        ("[topics.t.schedules.s]\ncron = '@daily'\nzone = 'Berlin'\nbody = 'x'", r#"no time zone "Berlin""#),
    ] {
        let ran = apply(&broker, format!("[topics.a.groups.default]\nfair = true\n{mistake}"));
        ran.fails(1, cause);
        assert_eq!(ran.out, "");
    }
    popq(&broker, "apply missing.toml").fails(1, "missing.toml");
    assert_eq!(export(&broker), before);
    Ok(())
}

#[test]
fn a_file_is_read_as_any_editor_saves_it() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let text = "# Nightly\n[topics.t.schedules.s]\nevery = \"24h\"\nbody = \"Grüße\"\n";
    assert_eq!(field(&apply(&broker, text).json(), "name"), ["t", "t/s"]);

    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| Vec::from_iter(windows.encode_utf16().flat_map(bytes));
    for file in [windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(apply(&broker, file).json(), [] as [Value; 0]);
    }
    apply(&broker, b"[topics.t.schedules.s]\nevery = '24h'\nbody = 'Gr\xfc\xdfe'").fails(1, "not UTF-8");
    Ok(())
}

#[test]
fn a_token_that_only_monitors_applies_nothing_and_exports_no_body() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    popq(&broker, "schedule set t s --every 1h secret --json").json();
    popq(&broker, "token create watcher --monitor * --out watcher.toml --json").json();
    let exported = popq(&broker, "--profile watcher.toml export");
    exported.fails(1, "shown only to a token that may pop it");
    assert_eq!(exported.out, "");
    popq_fed(&broker, "--profile watcher.toml apply -", b"[topics.new]")
        .fails(1, r#"token "watcher" lacks the"#);
    Ok(())
}

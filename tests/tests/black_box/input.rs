//! Files, paths and times, as people have them.

use super::*;

fn popped(broker: &Broker, topic: &str) -> Vec<Value> {
    popq(broker, &format!("pop {topic} --max 9 --ack --json")).json()
}

#[test]
fn lines_are_read_as_people_save_them() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let windows = "\u{feff} a é \r\n\r\n \r\nlast";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let plain =
        [" a é \n\n \nlast\n", windows, " a é \r\r \rlast\r", "\u{feff} a é \n\u{feff} \n\u{feff}last"];
    for input in plain.map(Vec::from).into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]) {
        assert_eq!(popq_fed(&broker, "send t --lines - --json", &input).json().len(), 3);
        assert_eq!(field(&popped(&broker, "t"), "body"), [" a é ", " ", "last"]);
    }
    Ok(())
}

#[test]
fn joined_files_are_read_as_one_unless_a_line_end_is_missing() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    popq_fed(&broker, "send t --jsonl - --json", "\u{feff}{\"body\":\"a\"}\r\n".repeat(2).as_bytes()).json();
    assert_eq!(field(&popped(&broker, "t"), "body"), ["a", "a"]);
    for (flag, file) in [("--jsonl", "\u{feff}{\"body\":\"a\"}"), ("--lines", "\u{feff}a")] {
        popq_fed(&broker, &format!("send t {flag} -"), file.repeat(2).as_bytes()).fails(1, "byte-order mark");
    }
    assert_eq!(popped(&broker, "t").len(), 0);
    Ok(())
}

#[test]
fn a_long_file_keeps_its_order() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let lines: Vec<_> = numbers(20_000).collect();
    std::fs::write(broker.dir().join("lines.txt"), lines.join("\n"))?;
    let sent = popq(&broker, "send t --lines lines.txt --json").json();

    let popped = popq(&broker, "pop t --max 30000 --invisible 1h --json").json();
    assert_eq!((field(&popped, "id"), field(&popped, "body")), (field(&sent, "id"), lines));
    Ok(())
}

#[test]
fn a_bad_line_is_named_and_those_before_it_are_sent() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let long_key = format!(r#"{{"body":"c","key":"{}"}}"#, "k".repeat(257));
    let long_name = format!(r#"{{"body":"c","{}":1}}"#, "n".repeat(3_000_000));
    for (bad, cause) in [
        ("{oops", "key must be a string"),
        (&long_key, "the key's size in bytes is 257"),
        (&long_name, "unknown field `nnn"),
    ] {
        let input = format!(
            "{{\"body\":{{\"n\": 1.0}},\"key\":\"own\"}}\n\n{{\"body\":\"b\"}}\n{bad}\n{{\"body\":\"never\"}}"
        );
        let sent = popq_fed(&broker, "send t --jsonl - --key flag --json", input.as_bytes());
        assert!(sent.err.len() < 1000);
        sent.fails(1, &format!("2 message(s), up to line 3: line 4 of standard input: {cause}"));

        let popped = popped(&broker, "t");
        assert_eq!(
            [field(&popped, "body"), field(&popped, "key")],
            [[r#"{"n": 1.0}"#, "b"], ["own", "flag"]]
        );
        assert_eq!(field(&sent.lines(), "id"), field(&popped, "id"));
    }
    Ok(())
}

#[test]
fn what_popq_prints_can_be_sent_again() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let send = "send t --file - --key k --tag g --prop a=1 --priority 3 --ttl 1h --json";
    let id = field(&popq_fed(&broker, send, b"\xff\n").json(), "id").remove(0);
    let pop = popq(&broker, "pop t --json");
    let original = pop.lines().remove(0);
    popq(&broker, &format!("reject {} --json", original["receipt"].as_str().unwrap())).json();

    let others =
        ["find t", "dead list t", &format!("show {id}")].map(|line| popq(&broker, &format!("{line} --json")));
    for printed in others.into_iter().chain([pop]) {
        popq_fed(&broker, "send copy --jsonl - --json", printed.out.as_bytes()).json();
        let copy = popped(&broker, "copy").remove(0);
        for name in ["body_base64", "key", "tag", "properties", "priority", "ttl_ms"] {
            assert!(copy[name] == original[name] && !copy[name].is_null(), "{name} of {printed:?}");
        }
    }
    Ok(())
}

#[test]
fn a_dash_stands_for_standard_input() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let id = field(&popq_fed(&broker, "send t - --json", b"hi\nthere\n").json(), "id").remove(0);
    popq(&broker, "send t other --json").json();
    popq(&broker, "send t a -").fails(2, "- stands for standard input");
    let batch = popq(&broker, "pop t --max 9 --json").json();
    assert_eq!(field(&batch, "body"), ["hi\nthere\n", "other"]);
    popq_fed(&broker, "reject - --json", field(&batch, "receipt").join("\n").as_bytes()).json();

    assert_eq!(popq(&broker, "dead purge t - --yes --json").json().len(), 0, "no ids choose no letter");
    assert_eq!(field(&popq_fed(&broker, "dead redrive t - --json", id.as_bytes()).json(), "id"), [id]);
    Ok(())
}

#[test]
fn a_time_may_be_a_date_or_name_its_zone() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let in_tokyo = |line: &str| run(broker.popq().env("TZ", "Asia/Tokyo").args(line.split(' ')), b"").json();
    // Within the ten years that a message may be scheduled for.
    let sent_at =
        field(&[popq(&broker, "token create a --admin --aws --json").json().remove(0)], "created_at");
    let year = sent_at[0][..4].parse::<u32>()? + 2;
    in_tokyo(&format!("send t a --at {year}-01-15 --json"));
    in_tokyo(&format!("send t b --at {year}-01-15T02:30[Europe/Berlin] --json"));
    assert_eq!(
        field(&in_tokyo("find t --scheduled --json"), "due_at"),
        [format!("{year}-01-14T15:00:00.000Z"), format!("{year}-01-15T01:30:00.000Z")]
    );

    in_tokyo("send t now --json");
    assert_eq!(in_tokyo("find t --since 2020-01-01 --json").len(), 1);
    assert_eq!(in_tokyo(&format!("find t --since {year}-01-01 --json")).len(), 0);
    Ok(())
}

#[test]
fn a_tilde_is_the_home_folder_where_no_shell_has_expanded_it() -> Result<()> {
    let (home, elsewhere) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let command = |line: &str| {
        let mut command = Command::new(POPQ);
        command.args(line.split(' ')).env_clear().env("HOME", home.path()).current_dir(&elsewhere);
        command
    };
    let serve = "serve --config ~/popq.toml --listen 127.0.0.1:0 --http off";
    std::fs::write(home.path().join("popq.toml"), "data = '$HOME/popq-data'")?;
    run(&mut command(serve), b"").fails(1, "only a shell expands $HOME");

    std::fs::write(home.path().join("popq.toml"), "data = '~/popq-data'")?;
    let mut broker = popq_tests::Process::spawn(command(serve).stdout(Stdio::piped()))?;
    std::io::BufRead::read_line(
        &mut std::io::BufReader::new(broker.0.stdout.as_mut().unwrap()),
        &mut String::new(),
    )?;
    run(command("backup ~/copy --json").env("POPQ_PROFILE", "~/popq-data/admin.toml"), b"").json();
    assert!(home.path().join("copy/store").exists() && elsewhere.path().read_dir()?.next().is_none());
    Ok(())
}

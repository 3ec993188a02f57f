//! A key-value store whose clients come and go.
//!
//! `store serve FILE` writes its address to FILE. `store put FILE KEY VALUE` and `store get FILE KEY` are clients, and so is
//! `store load FILE`, which makes calls until it is killed. `store serve FILE 10.0.0.1:4242` also serves other machines.

use std::collections::HashMap;
use std::error::Error;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use fabric_backends::{Call, Carrier, Connection, Listening, Options, Server, Transport, run};

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

const PUT: Call<(String, String), ()> = Call::new("put");
const GET: Call<String, Option<String>> = Call::new("get");

/// The address holds a secret, so only this user can read the file. No client ever sees half of it.
fn publish(address: &str, file: &str) -> std::io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(Path::new(file).with_file_name("."))?;
    writeln!(draft, "{address}")?;
    draft.persist(file)?;
    Ok(())
}

/// `way` is an address of this machine, or the library that carries all clients.
fn serve(file: &str, way: Option<&str>) -> Outcome {
    let mut listening = Listening::default();
    match way.map(|way| (way.parse(), way.parse())) {
        None => {}
        Some((Ok(network), _)) => listening.network = Some(network),
        Some((_, Ok(library))) => listening.carrier = Carrier::Library(library),
        Some(_) => return Err("the last argument must be IP:PORT, ofi or ucx".into()),
    }
    run(&Options::default(), |port| -> Outcome {
        if port.info().index() > 0 {
            return Ok(());
        }
        let address = port.listen(&listening)?;
        publish(&address, file).map_err(|error| format!("cannot write {file}: {error}"))?;
        let mut server = Server::new(HashMap::new())
            .on(PUT, |table, (key, value)| _ = table.insert(key, value))
            .on(GET, |table, key| table.get(&key).cloned());
        Ok(server.run(port)?)
    })?;
    Ok(())
}

fn connect(file: &str) -> Outcome<Connection> {
    let address =
        std::fs::read_to_string(file).map_err(|error| format!("cannot read {file}: {error}"))?;
    Ok(Connection::open(&address)?)
}

fn put(file: &str, key: &str, value: &str) -> Outcome {
    Ok(connect(file)?.call_to(PUT, &(key.into(), value.into()))?)
}

fn get(file: &str, key: &str) -> Outcome {
    let value = connect(file)?.call_to(GET, &key.into())?;
    println!("{}", value.ok_or_else(|| format!("the store has no key `{key}`"))?);
    Ok(())
}

fn load(file: &str) -> Outcome {
    let mut store = connect(file)?;
    println!("calling over {}", store.carrier());
    let entry = ("load".to_owned(), "x".repeat(20_000));
    loop {
        store.call_to(PUT, &entry)?;
        store.call_to(GET, &entry.0)?;
    }
}

fn main() -> ExitCode {
    let arguments: Vec<_> =
        std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", file] => serve(file, None),
        ["serve", file, way] => serve(file, Some(way)),
        ["put", file, key, value] => put(file, key, value),
        ["get", file, key] => get(file, key),
        ["load", file] => load(file),
        _ => {
            eprintln!(
                "usage: store serve FILE [IP:PORT|ofi|ucx] | put FILE KEY VALUE | get FILE KEY | load FILE"
            );
            return ExitCode::from(2);
        }
    };
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

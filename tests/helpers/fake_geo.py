"""A GEO directory tree with simulated series, and an unreliable loopback server for it."""

import gzip
import io
import json
import re
import tarfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit
from zlib import crc32

import numpy as np
import pandas as pd

import gpumeth

ERROR_PAGE = b"<!DOCTYPE html>\n<html><body>Service unavailable</body></html>"
FTP_URL = "ftp://ftp.ncbi.nlm.nih.gov/geo"


def gzip_content(content):
    return gzip.compress(content if isinstance(content, bytes) else content.encode(), 1, mtime=0)


def build_tar(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def get_accession_directory(accession):
    category = {"GSE": "series", "GSM": "samples"}[accession[:3]]
    return f"{category}/{re.sub(r'[0-9]{1,3}$', 'nnn', accession)}/{accession}"


class SimulatedArrays:
    """Simulated scans, and their expected layers from a direct `gpumeth run`."""

    def __init__(self, directory, sample_count, probes=3000, seed=1, probe_ids=()):
        self.idats = directory / "idat"
        self.ids = list(
            gpumeth.simulate(samples=sample_count, probes=probes, idat=self.idats, seed=seed).index
        )
        self.manifest = (self.idats / "manifest.csv").rename(directory / f"{directory.name}.csv")
        replacement_ids, text = iter(probe_ids), self.manifest.read_text()
        self.manifest.write_text(
            re.sub(r"^cg\d+", lambda m: next(replacement_ids, m[0]), text, flags=re.M)
        )
        self.store = directory / "direct.zarr"
        gpumeth.run(self.idats, store=self.store, manifest=self.manifest, device="cpu")
        self.layers = {name: array.to_pandas() for name, array in gpumeth.open(self.store).items()}
        self._unused_ids = iter(self.ids)

    def allocate_ids(self, count):
        return [next(self._unused_ids) for _ in range(count)]

    def read_idat_bytes(self, scan, colour):
        return (self.idats / scan.split("_")[0] / f"{scan}_{colour}.idat").read_bytes()


@dataclass
class FakeSample:
    accession: str
    arrays: SimulatedArrays
    scan: str
    platform: str = "GPL13534"
    title: str = ""
    description: str = "genomic DNA"
    characteristics: list = field(default_factory=list)
    files: list = field(default_factory=list)

    def get_layer_values(self, layer):
        return self.arrays.layers[layer][self.scan]


def format_signal_table(samples, names, suffixes=(" Unmethylated Signal", " Methylated Signal")):
    columns = {
        f"{name}{suffix}": sample.get_layer_values(layer).astype(int)
        for sample, name in zip(samples, names, strict=True)
        for suffix, layer in zip(suffixes, ("unmeth", "meth"), strict=True)
        if suffix is not None
    }
    return pd.DataFrame(columns).rename_axis("ID_REF").to_csv(sep="\t")


def format_series_matrix(accession, samples, *, betas=True, files=(), members=()):
    def format_line(key, fields):
        return "\t".join([f"!{key}", *(f'"{value}"' for value in fields)])

    def format_ragged_lines(key, sample_fields, fill_value=""):
        line_count = max(map(len, sample_fields))
        return [
            format_line(key, [[*fields, *[fill_value] * line_count][n] for fields in sample_fields])
            for n in range(line_count)
        ]

    links = [
        [
            f"{FTP_URL}/{get_accession_directory(sample.accession)}/suppl/{file_name}"
            for file_name in sample.files
        ]
        for sample in samples
    ]
    lines = [
        format_line("Series_title", ["A study"]),
        format_line("Series_geo_accession", [accession]),
        *(
            format_line(
                "Series_supplementary_file",
                [f"{FTP_URL}/{get_accession_directory(accession)}/suppl/{file_name}"],
            )
            for file_name in files
        ),
        *(format_line("Series_relation", [f"SuperSeries of: {member}"]) for member in members),
        "",
        format_line("Sample_title", [sample.title for sample in samples]),
        format_line("Sample_geo_accession", [sample.accession for sample in samples]),
        format_line("Sample_source_name_ch1", ["blood"] * len(samples)),
        *format_ragged_lines(
            "Sample_characteristics_ch1", [sample.characteristics for sample in samples]
        ),
        format_line("Sample_description", [sample.description for sample in samples]),
        format_line("Sample_platform_id", [sample.platform for sample in samples]),
        *format_ragged_lines(
            "Sample_supplementary_file",
            [sample_links or ["NONE"] for sample_links in links],
            "NONE",
        ),
        format_line("Sample_data_row_count", [3000 if betas else 0] * len(samples)),
        "!series_matrix_table_begin",
        "\t".join(f'"{value}"' for value in ["ID_REF", *(sample.accession for sample in samples)]),
    ]
    if betas:
        table = pd.DataFrame(
            {sample.accession: sample.get_layer_values("beta_raw") for sample in samples}
        )
        lines.append(
            table.rename(index='"{}"'.format).to_csv(sep="\t", header=False, quoting=3).strip()
        )
    return "\n".join([*lines, "!series_matrix_table_end", ""])


class FakeGeoSite:
    def __init__(self, root):
        self.root, self.search_index, self._sample_numbers = root, {}, iter(range(998, 10**6))

    def add_file(self, accession, name, content):
        file = self.root / get_accession_directory(accession) / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        return file

    def create_samples(self, arrays, count, platform="GPL13534", scans=None):
        samples = []
        for scan in scans or arrays.allocate_ids(count):
            number = next(self._sample_numbers)
            characteristics = [f"age: {number % 60 + 20}", f"sex: {'FM'[number % 2]}"]
            title = f"donor {number}"
            samples.append(FakeSample(f"GSM{number}", arrays, scan, platform, title))
            samples[-1].characteristics = characteristics[:: 1 if number % 3 else -1]
        return samples

    def add_series(
        self, accession, samples, tables=None, idats=(), *, sample_files=True, **options
    ):
        """Add a series. `idats` are the samples with IDAT files in RAW.tar.

        With `sample_files`, those files are also written to the samples' own directories.
        """
        files, archive_files = dict(tables or {}), {}
        for sample in idats:
            names = {
                colour: f"{sample.accession}_{sample.scan}_{colour}.idat.gz"
                for colour in ("Grn", "Red")
            }
            for colour, name in names.items():
                archive_files[name] = gzip_content(
                    sample.arrays.read_idat_bytes(sample.scan, colour)
                )
                if sample_files:
                    self.add_file(sample.accession, f"suppl/{name}", archive_files[name])
            sample.files = list(names.values()) if sample_files else []
        if archive_files:
            archive_files = {
                "GPL13534_manifest.csv.gz": gzip_content("IlmnID,AddressA_ID\ncg1,5\n"),
                **archive_files,
            }
            files[f"{accession}_RAW.tar"] = tar = build_tar(archive_files)
            rows = [
                ("Archive", f"{accession}_RAW.tar", tar),
                *(("File", *item) for item in archive_files.items()),
            ]
            file_list = "".join(
                f"{entry_type}\t{entry_name}\t01/17/2021 06:19:10\t{len(value)}\tIDAT\n"
                for entry_type, entry_name, value in rows
            )
            header = "#Archive/File\tName\tTime\tSize\tType\n"
            self.add_file(accession, "suppl/filelist.txt", (header + file_list).encode())
        for name, content in files.items():
            self.add_file(accession, f"suppl/{name}", content)
        platforms = dict.fromkeys(sample.platform for sample in samples)
        for platform in platforms:
            platform_samples = [sample for sample in samples if sample.platform == platform]
            stem = f"{accession}-{platform}" if len(platforms) > 1 else accession
            text = format_series_matrix(accession, platform_samples, files=files, **options)
            self.add_file(accession, f"matrix/{stem}_series_matrix.txt.gz", gzip_content(text))
        self.search_index[accession] = {*platforms, *(sample.accession for sample in samples)}
        return samples


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _send_body(self, status, body=b"", headers=(), *, max_bytes=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:max_bytes])
        self.close_connection |= max_bytes is not None

    def _search_series(self, query):
        accessions = set(re.findall(r"(G[A-Z]{2}\d+)\[ACCN\]", query["term"]))
        search_index = self.server.site.search_index
        matches = [name for name, indexed in search_index.items() if indexed & accessions]
        ids = [str(200_000_000 + int(name[3:])) for name in reversed(matches)]
        page = ids[int(query["retstart"]) :][: min(int(query["retmax"]), 20)]
        return json.dumps({"esearchresult": {"count": str(len(ids)), "idlist": page}}).encode()

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        path = unquote(url.path).removeprefix("/geo/")
        range_header = self.headers.get("Range", "0") if server.supports_ranges else "0"
        start = int(re.sub(r"\D", "", range_header))
        with server.lock:
            server.requests.append((time.monotonic(), path, start, query))
            server.attempt_counts[self.path] += 1
            attempt = server.attempt_counts[self.path]
        server.on_request(path)
        fault_code = (
            crc32(f"{self.path} {attempt}".encode()) % 10 if server.flaky and attempt % 4 else None
        )
        file = server.site.root / path
        if fault_code in (0, 1):
            return self._send_body((429, 503)[fault_code], ERROR_PAGE, {"Retry-After": 0})
        if path.endswith("/entrez/eutils/esearch.fcgi"):
            body = self._search_series(query)
        elif file.is_dir():
            names = sorted(quote(entry.name).replace("_", "%5F") for entry in file.iterdir())
            links = "".join(
                f'<a href="{name}">{name}</a> 2021-01-17 06:19  1.4G\n' for name in names
            )
            body = f'<html><pre><a href="/geo/series/">Parent Directory</a>\n{links}</pre>'.encode()
        elif file.is_file():
            body = file.read_bytes()
        else:
            return self._send_body(404, ERROR_PAGE)
        headers = {"Last-Modified": f"version {crc32(body)}"}
        if start >= len(body) > 0:
            return self._send_body(416)
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        max_bytes = (len(body) - start) // 2 if fault_code in (2, 3, 4) else server.max_bytes
        return self._send_body(206 if start else 200, body[start:], headers, max_bytes=max_bytes)


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        """Ignore errors: a client disconnects once it has read a header."""

    def get_requested_paths(self, pattern=""):
        return [path for _, path, _, _ in self.requests if re.search(pattern, path)]


@contextmanager
def serve_geo(site, *, flaky=False):
    """Serve `site`. If `flaky`, reject about 1 in 7 requests and truncate 1 in 4 responses."""
    server = _Server(("127.0.0.1", 0), _Handler)
    server.site, server.flaky, server.lock = site, flaky, threading.Lock()
    server.requests, server.attempt_counts, server.on_request = [], Counter(), lambda path: None
    server.supports_ranges, server.max_bytes = True, None
    server.url = f"http://127.0.0.1:{server.server_port}/geo/"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def shuffle_items(items, seed=0):
    return [items[index] for index in np.random.default_rng(seed).permutation(len(items))]

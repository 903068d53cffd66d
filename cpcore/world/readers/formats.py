"""Recognition of file formats that a reader does not support, so that the error can name them."""

import re

EXPORT_HINT = "export it as CSV"
XML_PROLOG = rb"(?>\s+|<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^>]*>)*"
NMEA_SENTENCE = rb"\$[A-Z]{2}(GGA|RMC|GLL|GNS|GSV),"
UNSUPPORTED_FORMATS = {  # regular expression for the start of the file: description and advice
    rb"PK\x03\x04": "a spreadsheet or a zip archive: save or extract it as CSV",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet: save it as CSV",
    rb"PAR1": "a Parquet file: convert it with pandas.read_parquet(...).to_csv(...)",
    rb"\x1f\x8b": "gzip data: decompress it, or end its name in .gz",
    rb"BZh\d|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd": "compressed, but not with gzip: decompress it",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text: save it as CSV UTF-8",
    rb"version https://git-lfs": "a Git LFS pointer: fetch the data with git lfs pull",
    rb"#ROSBAG": "a ROS bag: export its topics as CSV",
    rb"\x89MCAP": "an MCAP file (ROS 2 bag): export its topics as CSV",
    rb"SQLite format 3": f"an SQLite database (ROS 2 bag or nuPlan log): {EXPORT_HINT}",
    rb"MATLAB \d": f"a MATLAB file: {EXPORT_HINT}",
    rb"\x93NUMPY|\x80[\x02-\x05]": f"a NumPy array or a Python pickle: {EXPORT_HINT}",
    rb"\xd4\xc3\xb2\xa1|\xa1\xb2[\xc3\x3c]|\x4d\x3c\xb2\xa1|\n\r\r\n.{4}(\x4d\x3c|\x1a\x2b)": (
        "a packet capture: read its CPMs with read_reports"
    ),
    rb"\x89HDF|CDF[\x01\x02]": "a netCDF or HDF5 file: if it is a scene, pass it to read_scene",
    rb"..\x0e\x00CARLA_RECORDER": "a CARLA recording: pass it to read_scene",
    rb".*" + NMEA_SENTENCE: "an NMEA log of one vehicle: pass it to hybrid.run",
    rb".{8}\.FIT": f"a Garmin FIT file: {EXPORT_HINT}",
    rb'\s*(\[\s*)*\{\s*"': f"JSON or GeoJSON: {EXPORT_HINT}",
    **{
        rb"%s<%s[\s>/]" % (XML_PROLOG, root): description
        for root, description in {
            b"gpx": f"a GPX track: {EXPORT_HINT} with time, latitude and longitude",
            b"kml": f"a KML file: {EXPORT_HINT} with time, latitude and longitude",
            b"TrainingCenterDatabase": f"a TCX track: {EXPORT_HINT}",
            b"osm": "an OSM or Lanelet2 map: pass it as read_scene(tracks, lanelet_map=...)",
            b"OpenDRIVE": "an OpenDRIVE map, which has no tracks",
            b"OpenSCENARIO": "an OpenSCENARIO file: simulate it, and export the tracks as CSV",
            b"commonRoad": "a CommonRoad scenario: export its trajectories as CSV",
            rb"(net|routes|tripinfos|netstate|(sumoC|c)onfiguration)": (
                "a SUMO file without tracks: run sumo with --fcd-output, and read that file"
            ),
        }.items()
    },
}


def reject_unsupported_format(head: bytes) -> None:
    """Raise a ValueError that names the format, if the first bytes of a file identify one."""
    for pattern, description in UNSUPPORTED_FORMATS.items():
        if re.match(pattern, head.removeprefix(b"\xef\xbb\xbf"), re.DOTALL):
            raise ValueError(f"this is {description}")

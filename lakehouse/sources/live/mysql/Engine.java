import static java.nio.charset.StandardCharsets.UTF_8;

import io.debezium.embedded.Connect;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.spi.converter.CustomConverter;
import io.debezium.spi.converter.RelationalColumn;
import java.io.*;
import java.math.BigDecimal;
import java.nio.ByteBuffer;
import java.nio.charset.Charset;
import java.nio.file.*;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.time.*;
import java.time.format.DateTimeFormatter;
import java.util.*;
import org.apache.kafka.connect.data.*;
import org.apache.kafka.connect.source.SourceRecord;

/**
 * Runs Debezium's connector over one stretch of a binlog, and writes the changes as PostgreSQL's pgoutput would.
 *
 * <p>Its settings come on standard input, so that no file or command line has the password. It ends
 * when that input closes. Each message on standard output follows its length. Three are its own: S is a statement's
 * place, Z is the end of the stretch, and E is an error.
 */
public class Engine {
    static final long MILLIS_TO_2000 = 946_684_800_000L;
    static final DataOutputStream out =
            new DataOutputStream(new BufferedOutputStream(new FileOutputStream(FileDescriptor.out), 1 << 16));
    static final Map<String, Schema> layouts = new HashMap<>();
    static final Map<String, Integer> oids = new HashMap<>();
    static long start, end, begunAt = -1;
    static boolean hasEnded;
    static Struct movedRow;

    interface Body {
        void write(DataOutputStream message) throws IOException;
    }

    public static void main(String[] arguments) throws Exception {
        System.setOut(System.err);
        var input = new DataInputStream(System.in);
        var settings = new Properties();
        for (int count = input.readInt(); count > 0; count--) {
            settings.put(text(input), text(input));
        }
        end = Long.parseLong(settings.getProperty("lakehouse.end"));
        start = Long.parseLong(settings.getProperty("lakehouse.start", "0"));
        storeOffset(settings);
        trust(settings);
        var engine = DebeziumEngine.create(Connect.class)
                .using(settings)
                .using((succeeded, message, error) -> fail(message, error))
                .notifying((events, committer) -> take(events))
                .build();
        new Thread(engine).start();
        input.read();
        Runtime.getRuntime().halt(1);
    }

    static String text(DataInputStream input) throws IOException {
        return new String(input.readNBytes(input.readInt()), UTF_8);
    }

    /** The lake says where to start, so the engine's own file of offsets is made anew each time. */
    static void storeOffset(Properties settings) throws IOException {
        if (settings.get("lakehouse.offset") instanceof String offset) {
            var file = Path.of(settings.getProperty("offset.storage.file.filename"));
            var key = "[\"lakehouse\",{\"server\":\"lakehouse\"}]";
            try (var objects = new ObjectOutputStream(Files.newOutputStream(file))) {
                objects.writeObject(new HashMap<>(Map.of(key.getBytes(UTF_8), offset.getBytes(UTF_8))));
            }
        }
    }

    /** The drivers take certificates only as a key store. */
    static void trust(Properties settings) throws Exception {
        if (settings.get("lakehouse.certificates") instanceof String certificates) {
            var store = KeyStore.getInstance("JKS");
            store.load(null, null);
            try (var file = new FileInputStream(certificates)) {
                for (var certificate : CertificateFactory.getInstance("X.509").generateCertificates(file)) {
                    store.setCertificateEntry("authority" + store.size(), certificate);
                }
            }
            try (var file = new FileOutputStream(settings.getProperty("database.ssl.truststore"))) {
                store.store(file, settings.getProperty("database.ssl.truststore.password").toCharArray());
            }
        }
    }

    /** Heartbeats go on after an error, which is told only before the next batch. So the end waits for that. */
    static synchronized void take(List<ChangeEvent<SourceRecord, SourceRecord>> events) {
        if (hasEnded) {
            finish('Z', message -> {});
        }
        events.forEach(event -> take(event.value()));
    }

    static void take(SourceRecord record) {
        var value = (Struct) record.value();
        var offset = record.sourceOffset();
        long restart = position((String) offset.get("file"), ((Number) offset.get("pos")).longValue());
        var isOfTheSnapshot = offset.get("snapshot") != null && !"false".equalsIgnoreCase("" + offset.get("snapshot"));
        if (hasEnded || value == null || isOfTheSnapshot) {
            return;
        }
        var source = value.schema().field("source") == null ? null : value.getStruct("source");
        long at = source == null ? restart : position(source.getString("file"), source.getInt64("pos"));
        if (at >= end) {
            hasEnded = true;
        } else if (source != null && at < start) {
            fail("it has started before the position that it was given", null);
        } else if (value.schema().field("ddl") != null) {
            send('S', message -> {
                message.writeLong(at);
                message.writeLong(restart);
            });
        } else if (source != null) {
            change(record, value, source, at);
        }
    }

    static long position(String file, long offset) {
        return Long.parseLong(file.substring(file.lastIndexOf('.') + 1)) << 32 | offset;
    }

    static void change(SourceRecord record, Struct value, Struct source, long at) {
        // The connector splits a change of key, and the reader pairs the halves itself.
        if (record.headers().lastWithName("__debezium.newkey") != null) {
            movedRow = value.getStruct("before");
            return;
        }
        Struct before = movedRow == null ? value.getStruct("before") : movedRow, after = value.getStruct("after");
        movedRow = null;
        int oid = describe(source.getString("db"), source.getString("table"), value.schema().field("after").schema());
        if (at != begunAt) {
            send('B', message -> {
                message.writeLong(begunAt = at);
                message.writeLong((source.getInt64("ts_ms") - MILLIS_TO_2000) * 1000);
                message.writeInt(0);
            });
        }
        if (value.getString("op").equals("t")) {
            send('T', message -> {
                message.writeInt(1);
                message.writeByte(0);
                message.writeInt(oid);
            });
            return;
        }
        send(before == null ? 'I' : after == null ? 'D' : 'U', message -> {
            message.writeInt(oid);
            writeRow(message, 'O', before);
            writeRow(message, 'N', after);
        });
    }

    static int describe(String database, String table, Schema layout) {
        int oid = oids.computeIfAbsent(table, name -> oids.size() + 1);
        if (layouts.put(table, layout) != layout) {
            send('R', message -> {
                message.writeInt(oid);
                message.write((database + "\0" + table + "\0f").getBytes(UTF_8));
                message.writeShort(layout.fields().size());
                for (var field : layout.fields()) {
                    message.write(("\1" + field.name() + "\0").getBytes(UTF_8));
                    message.writeLong(0);
                }
            });
        }
        return oid;
    }

    static void writeRow(DataOutputStream message, char kind, Struct row) throws IOException {
        if (row == null) {
            return;
        }
        message.writeByte(kind);
        message.writeShort(row.schema().fields().size());
        for (var field : row.schema().fields()) {
            var value = row.getWithoutDefault(field.name());
            message.writeByte(value == null ? 'n' : 't');
            if (value != null) {
                var text = spelt(value, "io.debezium.data.Bits".equals(field.schema().name())).getBytes(UTF_8);
                message.writeInt(text.length);
                message.write(text);
            }
        }
    }

    static String spelt(Object value, boolean isLittleEndian) {
        if (value instanceof ByteBuffer buffer) {
            value = buffer.array();
        }
        if (value instanceof byte[] bytes) {
            var ordered = bytes.clone();
            for (int index = 0; isLittleEndian && index < bytes.length; index++) {
                ordered[index] = bytes[bytes.length - 1 - index];
            }
            return HexFormat.of().formatHex(ordered);
        }
        if (value instanceof Boolean flag) {
            return flag ? "1" : "0";
        }
        if (value instanceof Float number) {
            return Double.toString(number);
        }
        return value instanceof BigDecimal number ? number.toPlainString() : value.toString();
    }

    static synchronized void send(char kind, Body body) {
        try {
            var message = new ByteArrayOutputStream();
            message.write(kind);
            body.write(new DataOutputStream(message));
            out.writeInt(message.size());
            message.writeTo(out);
            if (kind == 'Z' || kind == 'E') {
                out.flush();
            }
        } catch (IOException error) {
            Runtime.getRuntime().halt(1);
        }
    }

    static synchronized void finish(char kind, Body body) {
        send(kind, body);
        Runtime.getRuntime().halt(0);
    }

    /** Only the innermost cause is told. Those round it may quote the event, and with it a row. */
    static void fail(String text, Throwable error) {
        while (error != null && error.getCause() != null) {
            error = error.getCause();
        }
        var told = error == null ? text : error.toString();
        finish('E', message -> message.write(told.getBytes(UTF_8)));
    }

    /** Takes the binlog's own value for each type of which the connector would lose or make up a part. */
    public static class Exact implements CustomConverter<SchemaBuilder, RelationalColumn> {
        static final DateTimeFormatter MOMENT = DateTimeFormatter.ofPattern("uuuu-MM-dd HH:mm:ss.SSSSSS");
        static final String DATES = "DATE|DATETIME|TIMESTAMP";
        static final String OTHERS = "TIME|YEAR|BOOL(EAN)?|VECTOR|GEOM\\w+|(MULTI)?(POINT|LINESTRING|POLYGON)";

        Properties settings;

        @Override
        public void configure(Properties properties) {
            settings = properties;
        }

        @Override
        public void converterFor(RelationalColumn column, ConverterRegistration<SchemaBuilder> registration) {
            var type = column.typeName().toUpperCase(Locale.ROOT);
            var charset = settings.getProperty("charset." + column.dataCollection() + "." + column.name());
            if (type.matches(DATES + "|" + OTHERS)) {
                var none = type.matches(DATES) && !column.isOptional() ? "0000-00-00" : null;
                registration.register(SchemaBuilder.string().optional(), value -> value == null ? none : exact(value));
            } else if (charset != null) {
                registration.register(SchemaBuilder.string().optional(), value -> decoded(value, charset));
            }
        }

        /** The connector can lose track of a character set, and MySQL's latin1 has five bytes more than Java's. */
        static String decoded(Object value, String charset) {
            if (!(value instanceof byte[] bytes)) {
                return value == null ? null : value.toString();
            }
            if (!charset.equals("latin1")) {
                return new String(bytes, UTF_8);
            }
            var characters = new String(bytes, Charset.forName("windows-1252")).toCharArray();
            for (int index = 0; index < bytes.length; index++) {
                characters[index] = characters[index] == '\uFFFD' ? (char) (bytes[index] & 0xFF) : characters[index];
            }
            return new String(characters);
        }

        static String exact(Object value) {
            if (value instanceof ZonedDateTime moment) {
                var inUtc = moment.withZoneSameInstant(ZoneOffset.UTC);
                return moment.toEpochSecond() == 0 ? "0000-00-00" : MOMENT.format(inUtc);
            }
            if (value instanceof LocalDateTime moment) {
                return MOMENT.format(moment);
            }
            if (value instanceof Duration signed) {
                var time = signed.abs();
                return String.format(Locale.ROOT, "%s%02d:%02d:%02d.%06d", signed.isNegative() ? "-" : "",
                        time.toHours(), time.toMinutesPart(), time.toSecondsPart(), time.toNanosPart() / 1000);
            }
            return Year.of(1900).equals(value) ? "0" : spelt(value, false);
        }
    }
}

import static java.nio.charset.StandardCharsets.UTF_8;

import io.debezium.embedded.Connect;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.source.SourceRecord;

/**
 * Runs one Debezium connector at a time, by commands on standard input, and answers each with a line.
 *
 * <p>`start FOLDER` reads connector.properties there, and appends to events.tsv. `forget` stops committing offsets, as
 * if the worker were about to crash; `forget N` does so after N more events. `stop` ends the connector.
 */
public class Engine {
    static JsonConverter withSchema, bare;
    static final AtomicLong toCommit = new AtomicLong();
    static DebeziumEngine<?> engine;
    static Thread thread;

    public static void main(String[] arguments) throws Exception {
        var commands = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        for (String line; (line = commands.readLine()) != null; ) {
            String[] words = line.split(" ", 2);
            switch (words[0]) {
                case "start" -> start(Path.of(words[1]));
                case "forget" -> toCommit.set(words.length > 1 ? Long.parseLong(words[1]) : 0);
                case "stop" -> {
                    engine.close();
                    thread.join();
                }
                default -> throw new IllegalArgumentException(line);
            }
            System.out.println("done");
        }
        System.exit(0);
    }

    static void start(Path folder) throws IOException {
        var properties = new Properties();
        try (var reader = Files.newBufferedReader(folder.resolve("connector.properties"))) {
            properties.load(reader);
        }
        String fillsNulls = properties.getProperty("replace.null.with.default", "true");
        withSchema = converter(true, fillsNulls);
        bare = converter(false, fillsNulls);
        toCommit.set(Long.MAX_VALUE);
        engine = DebeziumEngine.create(Connect.class)
                .using(properties)
                .using((succeeded, message, error) -> {
                    if (!succeeded) {
                        System.err.println(message);
                        System.exit(1);
                    }
                })
                .notifying((events, committer) -> {
                    long commit = Math.min(events.size(), toCommit.getAndAdd(-events.size()));
                    append(events, folder.resolve("events.tsv"));
                    if (commit > 0) {
                        for (var event : events.subList(0, (int) commit)) {
                            committer.markProcessed(event);
                        }
                        committer.markBatchFinished();
                    }
                })
                .build();
        thread = new Thread(engine);
        thread.setDaemon(true);
        thread.start();
    }

    /** Writes a line for each event: its topic, Kafka's hash of its key, the key, and the value in both forms. */
    static void append(List<ChangeEvent<SourceRecord, SourceRecord>> events, Path file) {
        try (var out = Files.newBufferedWriter(file, StandardOpenOption.APPEND)) {
            for (var event : events) {
                SourceRecord record = event.value();
                String key = json(bare, record.keySchema(), record.key());
                String hash = String.valueOf(Utils.toPositive(Utils.murmur2(key.getBytes(UTF_8))));
                String value = json(withSchema, record.valueSchema(), record.value());
                String payload = json(bare, record.valueSchema(), record.value());
                out.write(String.join("\t", record.topic(), hash, key, value, payload) + "\n");
            }
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static String json(JsonConverter converter, Schema schema, Object value) {
        return value == null ? "null" : new String(converter.fromConnectData("", schema, value), UTF_8);
    }

    static JsonConverter converter(boolean hasSchema, String fillsNulls) {
        var converter = new JsonConverter();
        converter.configure(Map.of("schemas.enable", hasSchema, "replace.null.with.default", fillsNulls), false);
        return converter;
    }
}

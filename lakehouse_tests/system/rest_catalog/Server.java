import java.net.InetSocketAddress;
import java.util.HashMap;
import java.util.Map;
import org.apache.iceberg.jdbc.JdbcCatalog;
import org.apache.iceberg.rest.RESTCatalogAdapter;
import org.apache.iceberg.rest.RESTCatalogServlet;
import org.eclipse.jetty.servlet.ServletContextHandler;
import org.eclipse.jetty.servlet.ServletHolder;

/** Iceberg's own REST catalog, on loopback. Arguments: port, SQLite file, warehouse, and any S3 endpoint. */
class Server {
  public static void main(String[] arguments) throws Exception {
    var catalog = new JdbcCatalog();
    var properties = new HashMap<>(Map.of(
        "uri", "jdbc:sqlite:" + arguments[1], "clients", "1", "jdbc.schema-version", "V1", "warehouse", arguments[2]));
    if (arguments.length > 3) {
      properties.putAll(Map.of(
          "io-impl", "org.apache.iceberg.aws.s3.S3FileIO", "s3.endpoint", arguments[3], "s3.path-style-access", "true"));
    }
    catalog.initialize("rest", properties);
    var handler = new ServletContextHandler();
    handler.addServlet(new ServletHolder(new RESTCatalogServlet(new RESTCatalogAdapter(catalog))), "/*");
    var server = new org.eclipse.jetty.server.Server(new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0])));
    server.setHandler(handler);
    server.start();
    server.join();
  }
}

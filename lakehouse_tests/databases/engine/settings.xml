<settings>
  <!-- Some of Debezium's POMs name other repositories. -->
  <mirrors>
    <mirror><id>central</id><mirrorOf>*</mirrorOf><url>https://repo.maven.apache.org/maven2</url></mirror>
  </mirrors>
</settings>
